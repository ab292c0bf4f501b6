add_library(lks_reply STATIC arguments.c constraint.c json_calls.c reader.c reply.c syntax.c tagged_calls.c)
target_link_libraries(lks_reply PUBLIC lks_grammar lks_tokenizer PRIVATE PkgConfig::UTF8PROC)
