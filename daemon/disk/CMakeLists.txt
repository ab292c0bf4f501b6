add_library(lks_disk STATIC disk.c file.c folder.c format.c index.c threads.c upkeep.c)
target_link_libraries(lks_disk PUBLIC lks_base PkgConfig::UV PRIVATE PkgConfig::XXHASH Threads::Threads)
