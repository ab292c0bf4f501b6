add_library(lks_drafter STATIC dflash.c dflash_config.c drafter.c markov.c penalties.c queue.c reader.c
            small_model.c taps.c vocabulary.c)
target_link_libraries(lks_drafter PUBLIC lks_model)
