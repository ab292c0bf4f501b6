add_library(lks_model STATIC model.c rope.c upload.c weights.c llama/config.c llama/llama.c llama/tensors.c)
target_link_libraries(lks_model PUBLIC lks_format Threads::Threads)
