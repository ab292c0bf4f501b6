add_executable(jinja_driver driver.c)
target_link_libraries(jinja_driver PRIVATE lks_jinja)
