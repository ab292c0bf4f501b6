if(NOT LOCKSTEP_HAS_CUDA)
  return()
endif()

function(lks_add_cuda_library name architectures)
  add_library(${name} STATIC ${ARGN})
  set_target_properties(${name} PROPERTIES
    CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON CUDA_ARCHITECTURES "${architectures}")
  target_compile_options(${name} PRIVATE -fmad=false -lineinfo -Xcompiler=-Wall,-ffp-contract=off,-fno-exceptions
    $<$<BOOL:${LOCKSTEP_WERROR}>:-Werror=all-warnings>)
  target_link_libraries(${name} PUBLIC lks_kernels)
endfunction()

lks_add_cuda_library(lks_gpu_cuda "${CMAKE_CUDA_ARCHITECTURES}" ${LKS_GPU_SOURCES} ../gpu/nvidia.cu)
if(LOCKSTEP_TENSOR_ARCHITECTURES)
  lks_add_cuda_library(lks_backend_cuda "${LOCKSTEP_TENSOR_ARCHITECTURES}"
    attention.cu backend.cu embed.cu expert_matmul.cu experts.cu indexer.cu latent_attention.cu matmul.cu
    matmul_hopper.cu matmul_narrow.cu matmul_wide.cu matrix.cu)
else()
  lks_add_cuda_library(lks_backend_cuda "${CMAKE_CUDA_ARCHITECTURES}" ../gpu/only_portable.cu)
endif()
target_link_libraries(lks_backend_cuda PUBLIC lks_gpu_cuda)
