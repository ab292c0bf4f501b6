add_library(lks_layout STATIC
  arithmetic.c arrange.c budget.c demand.c drafter.c experts.c host_memory.c lanes.c split.c)
target_link_libraries(lks_layout PUBLIC lks_options PRIVATE PkgConfig::XXHASH)
