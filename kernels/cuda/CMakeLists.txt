if(NOT LOCKSTEP_HAS_CUDA)
  return()
endif()
add_library(lks_backend_cuda STATIC
  attention.cu backend.cu bank.cu compress.cu embed.cu expert_matmul.cu experts.cu indexer.cu latent_attention.cu
  matmul.cu matmul_hopper.cu matmul_narrow.cu matmul_wide.cu matrix.cu operand.cu pages.cu plan.cu rings.cu rope.cu
  run.cu sample.cu scratch.cu sends.cu streams.cu)
set_target_properties(lks_backend_cuda PROPERTIES CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON)
target_compile_options(lks_backend_cuda PRIVATE -fmad=false -lineinfo -Xcompiler=-Wall,-ffp-contract=off,-fno-exceptions
  $<$<BOOL:${LOCKSTEP_WERROR}>:-Werror=all-warnings>)
target_link_libraries(lks_backend_cuda PUBLIC lks_kernels)
