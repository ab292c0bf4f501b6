add_library(lks_model STATIC
  chunk.c claim.c crew.c experts.c model.c rope.c upload.c weights.c
  deepseek4/config.c deepseek4/config_gguf.c deepseek4/config_json.c deepseek4/family.c deepseek4/stack.c
  deepseek4/tensors.c llama/config.c llama/hybrid.c llama/layer_lists.c llama/llama.c llama/mixture.c
  llama/tensors.c)
target_link_libraries(lks_model PUBLIC lks_format Threads::Threads)
