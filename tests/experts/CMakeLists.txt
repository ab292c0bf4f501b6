lks_add_test(test_direct_reads SOURCES test_direct_reads.c LIBRARIES lks_format)
target_link_options(test_direct_reads PRIVATE -Wl,--wrap=io_uring_queue_init,--wrap=io_uring_submit)
lks_add_test(test_expert_tier SOURCES test_expert_tier.c LIBRARIES lks_model)
