lks_add_test(test_simulation SOURCES audit.c clients.c devices.c test_simulation.c LIBRARIES lks_sched)
lks_add_test(test_situations SOURCES test_situations.c LIBRARIES lks_sched)
