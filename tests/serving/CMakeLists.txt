# The real worker, with its samples replaced. The tests install it as the CPU's, beside a copy of the daemon.
add_executable(scripted_worker scripted_backend.c)
target_link_libraries(scripted_worker PRIVATE lks_worker lks_backend_cpu)
target_link_options(scripted_worker PRIVATE -Wl,--wrap=lks_backend_get)
