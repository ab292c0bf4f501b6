add_library(lks_grammar STATIC
  automaton.c characters.c containers.c follower.c formats.c grammar.c lexicon.c numbers.c
  pattern.c scalars.c schema.c terms.c types.c)
target_link_libraries(lks_grammar PUBLIC lks_output PRIVATE PkgConfig::UTF8PROC PkgConfig::XXHASH m)
