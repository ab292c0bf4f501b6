add_library(lks_backend_cpu STATIC
  attention.c backend.c bank.c choose.c experts.c indexer.c latent.c matmul.c matrix.c memory.c pool.c
  recurrence.c rings.c rows.c scratch.c step.c streams.c)
target_link_libraries(lks_backend_cpu PUBLIC lks_kernels Threads::Threads)

# These let loops be vectorised and change no result.
set(vector_options -fno-math-errno -fno-trapping-math -Wno-psabi)
if(LOCKSTEP_SANITIZE)
  # Unrolled and instrumented, the kernels take many minutes to compile.
  list(APPEND vector_options -O1 -g1 -DLKS_SMALL_CODE)
  # The tests spend most of their time in AVX2 or AVX-512 code, so there only the heap is watched, at a third of the cost.
  # The other instruction sets compile the same sources with every check.
  set(x86_options -O2 -ULKS_SMALL_CODE -fno-sanitize=undefined -fno-sanitize-address-use-after-scope
                   --param=asan-stack=0)
else()
  list(APPEND vector_options -O3)
endif()
target_compile_options(lks_backend_cpu PRIVATE ${vector_options})

# Compiles `sources` and the dense kernels of isa/ for one instruction set. Further arguments are compiler options.
function(lks_add_cpu_isa name sources)
  add_library(lks_cpu_${name} OBJECT isa/attend.c isa/chains.c isa/rows.c isa/table.c ${sources})
  target_compile_definitions(lks_cpu_${name} PUBLIC LKS_ISA_NAME=${name})
  target_compile_options(lks_cpu_${name} PUBLIC ${vector_options} ${ARGN})
  target_sources(lks_backend_cpu PRIVATE $<TARGET_OBJECTS:lks_cpu_${name}>)
endfunction()

# AVX-512 takes these from AVX2.
set(borrowed isa/attend_latent.c isa/experts.c isa/floats.c isa/index.c isa/latent_tiles.c isa/recurrence.c
             isa/sample.c isa/streams.c isa/vectors.c)

lks_add_cpu_isa(plain "${borrowed};isa/blocks_plain.c")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND x86_options -mavx2 -mfma -mf16c -DLKS_ISA_AVX2)
  lks_add_cpu_isa(fma "${borrowed};isa/blocks_plain.c" -mfma)
  lks_add_cpu_isa(avx2 "${borrowed};isa/bank_avx2.c;isa/bank_few_avx2.c;isa/blocks_x86.c;isa/panel_avx2.c"
                  ${x86_options})
  lks_add_cpu_isa(avx512 isa/blocks_x86.c ${x86_options} -DLKS_ISA_AVX512
                  -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mprefer-vector-width=512)
endif()
