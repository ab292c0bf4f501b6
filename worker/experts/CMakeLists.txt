# Models call the store, and the store reads what they have asked for, so the two are one library.
target_sources(lks_model PRIVATE catalog.c demand.c fetch.c readers.c store.c tier.c waves.c)
