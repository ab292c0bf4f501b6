foreach(folder text/tokenizer text/jinja kv sched engine http api)
  add_subdirectory(${folder})
endforeach()
