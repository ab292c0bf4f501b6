add_library(lks_base STATIC buffer.c error.c log.c utf8.c vocabulary.c)

add_library(lks_options STATIC options.c option_table.c option_values.c paths.c private.c)
target_link_libraries(lks_options PUBLIC lks_base)
