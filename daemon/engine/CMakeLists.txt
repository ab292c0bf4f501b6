add_library(lks_engine STATIC dispatch.c engine.c history.c process.c request.c supervisor.c)
target_link_libraries(lks_engine PUBLIC lks_options PkgConfig::UV PRIVATE lks_proto lks_sched)
