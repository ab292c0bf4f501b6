add_executable(tokenizer_tool tokenizer_tool.c)
target_link_libraries(tokenizer_tool PRIVATE lks_tokenizer PkgConfig::JANSSON Threads::Threads)
