add_library(lks_drafter STATIC dflash.c dflash_config.c drafter.c markov.c penalties.c queue.c reader.c
            small_model.c taps.c vocabulary.c deepseek4/dspark.c deepseek4/forms.c deepseek4/mtp.c
            deepseek4/stages.c)
target_link_libraries(lks_drafter PUBLIC lks_model)
