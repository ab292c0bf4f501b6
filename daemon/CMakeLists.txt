foreach(folder text/tokenizer text/jinja layout workers disk kv draft sched engine http api)
  add_subdirectory(${folder})
endforeach()

add_library(lks_output STATIC text/output.c text/stops.c)
target_link_libraries(lks_output PUBLIC lks_base)

add_executable(lockstepd main.c)
target_link_libraries(lockstepd PRIVATE lks_api lks_options)
