add_library(lks_base STATIC buffer.c error.c log.c utf8.c vocabulary.c)
