add_library(lks_workers STATIC backoff.c explain.c group.c process.c search.c supervisor.c watchdog.c worker.c)
target_link_libraries(lks_workers PUBLIC lks_layout lks_proto PkgConfig::UV)
