include(CMakePackageConfigHelpers)

# Installs a public library with its header NAME.h, and with what pkg-config and find_package(NAME) read. Both find
# their way from where they are installed, so --prefix may differ from the configured one.
function(lks_install_library name)
  cmake_parse_arguments(ARG "" "COMPONENT;DESCRIPTION;STATIC_NEEDS" "TARGETS" ${ARGN})
  set(made ${CMAKE_CURRENT_BINARY_DIR}/${name})
  set(cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/${name})
  foreach(target ${ARG_TARGETS})
    target_include_directories(${target} INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>
                               $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  endforeach()
  install(TARGETS ${ARG_TARGETS} EXPORT ${name} COMPONENT ${ARG_COMPONENT})
  install(FILES ${name}.h TYPE INCLUDE COMPONENT ${ARG_COMPONENT})

  file(RELATIVE_PATH include_from_pc ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(${PROJECT_SOURCE_DIR}/deploy/library.pc.in ${made}.pc @ONLY)
  install(FILES ${made}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT ${ARG_COMPONENT})

  # Later releases only add to a library, so any of them will do.
  write_basic_package_version_file(${made}ConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
  install(FILES ${made}ConfigVersion.cmake DESTINATION ${cmake_folder} COMPONENT ${ARG_COMPONENT})
  install(EXPORT ${name} FILE ${name}Config.cmake NAMESPACE lockstep:: DESTINATION ${cmake_folder}
          COMPONENT ${ARG_COMPONENT})
endfunction()
