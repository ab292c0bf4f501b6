# For every vendor. kernels/cuda and the tests' emulator compile these too.
set(sources
  bank.cu compress.cu device.cu experts.cu indexer.cu matrix.cu pages.cu pins.cu plan.cu recurrence.cu
  rings.cu rows.cu run.cu sample.cu scratch.cu sends.cu streams.cu
  portable/attention.cu portable/backend.cu portable/expert_matmul.cu portable/indexer.cu portable/int8.cu
  portable/latent_attention.cu portable/matmul.cu portable/matrix.cu)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set(LKS_GPU_SOURCES ${sources} CACHE INTERNAL "")
set(LKS_HIP_SOURCES ${sources} ${CMAKE_CURRENT_SOURCE_DIR}/amd.cu ${CMAKE_CURRENT_SOURCE_DIR}/only_portable.cu
  CACHE INTERNAL "")

if(LOCKSTEP_HAS_HIP)
  lks_add_hip_library(lks_backend_hip ${LKS_HIP_SOURCES})
  target_link_libraries(lks_backend_hip PUBLIC lks_kernels)
endif()
