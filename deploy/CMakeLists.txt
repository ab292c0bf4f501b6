# `programs` has every program that was built. Each is also in the component of its device, for the packages.
function(lks_install_programs device)
  set_target_properties(${ARGN} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS ${ARGN} COMPONENT programs)
  install(TARGETS ${ARGN} COMPONENT ${device} EXCLUDE_FROM_ALL)
endfunction()

lks_install_programs(cpu lockstep lockstepd lockstep-worker-cpu)
set(gpu_components)
foreach(device cuda hip)
  if(TARGET lockstep-worker-${device})
    lks_install_programs(${device} lockstep-worker-${device})
    list(APPEND gpu_components ${device})
  endif()
endforeach()

add_subdirectory(manual)

# systemd does not look in lib64 or in a multiarch folder.
install(FILES systemd/lockstep.service DESTINATION lib/systemd/system COMPONENT service)
install(FILES systemd/lockstep.sysusers DESTINATION lib/sysusers.d RENAME lockstep.conf COMPONENT service)
install(FILES systemd/lockstep.conf DESTINATION ${CMAKE_INSTALL_DATADIR}/lockstep COMPONENT service)

include(debian/packages.cmake)
