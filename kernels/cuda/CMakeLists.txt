if(NOT LOCKSTEP_HAS_CUDA)
  return()
endif()

lks_add_cuda_library(lks_gpu_cuda "${CMAKE_CUDA_ARCHITECTURES}" ${LKS_GPU_SOURCES} ../gpu/nvidia.cu)
if(LOCKSTEP_TENSOR_ARCHITECTURES)
  lks_add_cuda_library(lks_backend_cuda "${LOCKSTEP_TENSOR_ARCHITECTURES}"
    attention.cu attention_hopper.cu attention_narrow.cu attention_streaming.cu attention_wide.cu backend.cu
    embed.cu expert_hopper.cu expert_matmul.cu experts.cu indexer.cu latent_attention.cu matmul.cu
    matmul_hopper.cu matmul_narrow.cu matmul_split.cu matmul_streaming.cu matmul_wide.cu matrix.cu
    portable_hopper.cu portable_matmul.cu rows.cu)
else()
  lks_add_cuda_library(lks_backend_cuda "${CMAKE_CUDA_ARCHITECTURES}" ../gpu/only_portable.cu)
endif()
target_link_libraries(lks_backend_cuda PUBLIC lks_gpu_cuda)
