add_library(lks_api STATIC
  access.c api.c call.c chat.c completions.c conversation.c fields.c json_read.c json_write.c logits.c
  messages.c openai.c problem.c served_model.c status.c task.c tokens.c)
target_link_libraries(lks_api PUBLIC lks_engine lks_http lks_jinja lks_output lks_tokenizer PkgConfig::JANSSON m)
