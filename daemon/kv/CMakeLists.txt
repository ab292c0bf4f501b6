add_library(lks_kv STATIC budget.c host_memory.c pool.c)
target_link_libraries(lks_kv PUBLIC lks_base)
