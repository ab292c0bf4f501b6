# The rig wraps pwrite to fill the disk and to hold writes up.
add_library(disk_rig STATIC rig.c)
target_link_libraries(disk_rig PUBLIC lks_disk PkgConfig::CMOCKA PkgConfig::XXHASH)
target_link_options(disk_rig INTERFACE -Wl,--wrap=pwrite)

foreach(area entries eviction folder)
  lks_add_test(test_disk_${area} SOURCES test_disk_${area}.c LIBRARIES disk_rig)
endforeach()
