add_library(lks_engine STATIC dispatch.c engine.c history.c jobs.c request.c results.c speculation.c spill.c status.c)
target_link_libraries(lks_engine PUBLIC lks_options PkgConfig::UV
                      PRIVATE lks_disk lks_draft lks_layout lks_proto lks_sched lks_workers)
