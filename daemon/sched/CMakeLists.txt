add_library(lks_sched STATIC blame.c checkpoints.c copies.c drafts.c flush.c following.c homes.c offers.c pages.c
                             placement.c plan.c room.c scheduler.c seats.c steps.c)
target_link_libraries(lks_sched PUBLIC lks_kv)
