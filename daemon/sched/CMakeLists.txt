add_library(lks_sched STATIC blame.c checkpoints.c copies.c drafts.c flush.c homes.c pages.c placement.c
                             plan.c scheduler.c seats.c steps.c)
target_link_libraries(lks_sched PUBLIC lks_kv)
