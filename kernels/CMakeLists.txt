add_library(lks_kernels STATIC cpu/host.c fault.c quant/quantize.c quant/types.c)
target_link_libraries(lks_kernels PUBLIC m)

add_subdirectory(cpu)
add_subdirectory(mla)
if(NOT LOCKSTEP_ONLY_MLA)
  add_subdirectory(gpu)
  add_subdirectory(cuda)
endif()
