# The same tests of kernels/backend.h for every back end.
add_library(lks_op_tests OBJECT ops_main.c rig.c weights.c test_attention.c test_matmul.c test_rows.c test_sample.c)
target_link_libraries(lks_op_tests PUBLIC lks_kernels PkgConfig::CMOCKA)
foreach(backend cpu cuda)
  if(TARGET lks_backend_${backend})
    lks_add_test(test_ops_${backend} LIBRARIES lks_op_tests lks_backend_${backend})
  endif()
endforeach()
