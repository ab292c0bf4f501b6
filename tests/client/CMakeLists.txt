lks_add_test(test_options SOURCES test_options.c LIBRARIES lks_options)
lks_add_test(test_config SOURCES test_config.c LIBRARIES lks_options)
lks_add_test(test_client_parts SOURCES test_client_parts.c LIBRARIES lks_client)

# A program of a library user's, which test_library.py runs.
add_executable(ask_example ${PROJECT_SOURCE_DIR}/client/examples/ask.c)
target_link_libraries(ask_example PRIVATE liblockstep)

foreach(library liblockstep liblockstep_static)
  add_executable(uses_${library} library_user.c)
  target_link_libraries(uses_${library} PRIVATE ${library} PkgConfig::CMOCKA Threads::Threads)
endforeach()
