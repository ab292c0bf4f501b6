foreach(folder text/tokenizer text/jinja text/grammar text/reply layout workers disk kv draft sched engine http page api)
  add_subdirectory(${folder})
endforeach()

add_library(lks_output STATIC text/json_parse.c text/json_write.c text/output.c text/stops.c)
target_link_libraries(lks_output PUBLIC lks_base PkgConfig::JANSSON m)

add_executable(lockstepd drain.c main.c orphans.c)
target_link_libraries(lockstepd PRIVATE lks_api lks_options)
