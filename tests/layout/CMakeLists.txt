lks_add_test(test_lanes SOURCES test_lanes.c scene.c LIBRARIES lks_layout)
lks_add_test(test_budget SOURCES test_budget.c scene.c LIBRARIES lks_layout)
lks_add_test(test_drafter_place SOURCES test_drafter_place.c scene.c LIBRARIES lks_layout)
lks_add_test(test_patience SOURCES test_patience.c LIBRARIES lks_workers)
