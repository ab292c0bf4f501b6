lks_add_test(test_messages SOURCES test_messages.c LIBRARIES lks_proto)
lks_add_test(test_link_kills SOURCES test_link_kills.c LIBRARIES lks_proto)
lks_add_test(test_kv SOURCES test_kv.c LIBRARIES lks_kv lks_proto)
lks_add_test(test_plan SOURCES test_plan.c LIBRARIES lks_sched)
lks_add_test(test_draft SOURCES test_draft.c LIBRARIES lks_draft)
lks_add_test(test_batch SOURCES test_batch.c ../../worker/batch.c ../../worker/session.c
             LIBRARIES lks_drafter lks_proto lks_backend_cpu)

# The real worker on a pretended GPU. The tests install it as a GPU's worker beside a copy of the daemon.
add_executable(mirror_worker mirror_backend.c mirror_session.c)
target_link_libraries(mirror_worker PRIVATE lks_worker lks_backend_cpu)
target_link_options(mirror_worker PRIVATE -Wl,--wrap=lks_backend_get,--wrap=lks_session_open_device)
