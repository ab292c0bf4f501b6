add_library(lks_api STATIC
  access.c api.c call.c chat.c chat_request.c completions.c conversation.c dialogue.c dialogue_task.c
  fields.c fitting.c json_read.c
  logits.c messages.c messages_request.c metrics.c openai.c problem.c responses.c responses_request.c served_model.c
  status.c task.c tokens.c writing.c)
target_link_libraries(lks_api PUBLIC lks_engine lks_http lks_jinja lks_page lks_reply m PRIVATE PkgConfig::XXHASH)
