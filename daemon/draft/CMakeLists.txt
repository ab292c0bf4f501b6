add_library(lks_draft STATIC controller.c costs.c ngram.c)
target_link_libraries(lks_draft PUBLIC lks_base)
