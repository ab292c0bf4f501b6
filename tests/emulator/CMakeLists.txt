# The HIP back end's own source, compiled for the CPU against the headers in hip/.
# AddressSanitizer cannot follow the fibres' stacks.
if(LOCKSTEP_SANITIZE)
  return()
endif()

add_library(lks_emulator STATIC runtime.cpp waves.cpp)
target_include_directories(lks_emulator INTERFACE $<$<COMPILE_LANGUAGE:CXX>:${CMAKE_CURRENT_SOURCE_DIR}>)
target_compile_features(lks_emulator PUBLIC cxx_std_17)
# A fortified longjmp refuses to change stacks. GCC misses the use of a static variable in a generic lambda.
set(options -O2 -ffp-contract=off -fno-strict-aliasing -fno-exceptions -U_FORTIFY_SOURCE -Wall -Wno-unknown-pragmas
  -Wno-unused-but-set-variable $<$<BOOL:${LOCKSTEP_WERROR}>:-Werror>)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" AND NOT CMAKE_CROSSCOMPILING)
  file(STRINGS /proc/cpuinfo has_fma REGEX "^flags.* fma " LIMIT_COUNT 1)
  list(APPEND options $<$<BOOL:${has_fma}>:-mfma>)
endif()
target_compile_options(lks_emulator PRIVATE ${options})
target_link_libraries(lks_emulator PUBLIC lks_kernels Threads::Threads)

function(lks_add_emulated_library name)
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  add_library(${name} STATIC ${ARGN})
  target_compile_options(${name} PRIVATE ${options})
  target_link_libraries(${name} PUBLIC lks_emulator)
endfunction()

lks_add_emulated_library(lks_backend_emulated ${LKS_HIP_SOURCES})
lks_add_emulated_library(lks_mla_emulated ${LKS_MLA_GPU_SOURCES} ../mla/place_gpu.cu)

add_executable(emulated_worker)
target_link_libraries(emulated_worker PRIVATE lks_worker lks_backend_emulated)

add_executable(test_ops_emulated)
target_link_libraries(test_ops_emulated PRIVATE lks_op_tests lks_backend_emulated)
# These reach every kernel and weight type. All the tests would take some minutes.
foreach(pattern "*_type*" "*sweep*reference" "*sweep_of_attention" "*sweep_of_few_rows" "*sweep_of_samplers"
    "*recurrence*reference")
  string(REGEX MATCH "[a-z].*[a-z]" name ${pattern})
  string(REPLACE "*" "_" name ${name})
  add_test(NAME waves_of_32_${name} COMMAND test_ops_emulated --device 0 ${pattern} small)
  add_test(NAME waves_of_64_${name} COMMAND test_ops_emulated --device 1 ${pattern} small)
endforeach()

lks_add_test(test_waves SOURCES test_waves.cpp LIBRARIES lks_emulator)
