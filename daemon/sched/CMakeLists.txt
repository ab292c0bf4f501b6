add_library(lks_sched STATIC plan.c scheduler.c)
target_link_libraries(lks_sched PUBLIC lks_kv)
