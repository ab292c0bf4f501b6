add_executable(jinja_driver driver.c)
target_link_libraries(jinja_driver PRIVATE lks_jinja)

lks_add_test(test_template SOURCES test_template.c LIBRARIES lks_jinja Threads::Threads)
