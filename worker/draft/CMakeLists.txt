add_library(lks_drafter STATIC dflash.c dflash_config.c drafter.c penalties.c queue.c small_model.c vocabulary.c)
target_link_libraries(lks_drafter PUBLIC lks_model)
