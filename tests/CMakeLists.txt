enable_language(CXX) # for tests/emulator
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET GLOBAL cmocka)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

# A cmocka program. Exit status 77 is a skip.
function(lks_add_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES} PkgConfig::CMOCKA)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()

file(GLOB areas CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(area ${areas})
  get_filename_component(folder ${area} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
