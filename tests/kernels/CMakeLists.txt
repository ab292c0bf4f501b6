# The same tests of kernels/backend.h for every back end.
add_library(lks_op_tests OBJECT
  batches.c courses.c latent_formulas.c latent_layer.c latent_reference.c ops_main.c rig.c small_floats.c weights.c
  test_attention.c test_columns.c test_copies.c test_draft_attention.c test_draft_rows.c test_experts.c
  test_latent.c test_matmul.c test_recurrence.c test_rings.c test_rounding.c test_routing.c test_rows.c
  test_sample.c test_streams.c)
target_link_libraries(lks_op_tests PUBLIC lks_kernels PkgConfig::CMOCKA Threads::Threads)
foreach(backend cpu cuda hip)
  if(TARGET lks_backend_${backend})
    lks_add_test(test_ops_${backend} LIBRARIES lks_op_tests lks_backend_${backend})
  endif()
endforeach()
if(LOCKSTEP_TENSOR_ARCHITECTURES AND TARGET test_ops_cuda)
  add_test(NAME test_ops_cuda_portable COMMAND test_ops_cuda --math portable)
  set_tests_properties(test_ops_cuda_portable PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
endif()

# Its own chooser is linked in place of the back end's. These kernels are slow, so it runs only the tests that
# compare with the written formulas.
add_executable(test_ops_cpu_baseline choose_baseline.c)
target_link_libraries(test_ops_cpu_baseline PRIVATE lks_op_tests lks_backend_cpu)
if(NOT LOCKSTEP_SANITIZE)
  add_test(NAME test_ops_cpu_baseline COMMAND test_ops_cpu_baseline "*reference")
endif()

# A CPU has no pages of its own, so without a GPU the tests of copies run on the pretended one.
add_executable(test_ops_mirror ../engine/mirror_backend.c)
target_link_libraries(test_ops_mirror PRIVATE lks_op_tests lks_backend_cpu)
target_link_options(test_ops_mirror PRIVATE -Wl,--wrap=lks_backend_get)
add_test(NAME test_ops_mirror COMMAND test_ops_mirror "*pin*")

lks_add_test(test_cpu_device SOURCES test_cpu_device.c rig.c LIBRARIES lks_backend_cpu)
lks_add_test(test_scalar SOURCES test_scalar.c rig.c LIBRARIES lks_backend_cpu)
target_compile_options(test_scalar PRIVATE -Wno-psabi)

add_executable(convert_rows convert_rows.c)
target_link_libraries(convert_rows PRIVATE lks_kernels)
