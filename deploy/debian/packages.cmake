# The Debian packages that `cpack` makes. Each GPU worker has its own, so that no machine needs another vendor's
# runtime, and so does sparse MLA, which links every runtime that the build has.
set(here ${CMAKE_CURRENT_LIST_DIR})
set(CPACK_GENERATOR DEB)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT Lockstep CACHE STRING "The packages' maintainer, as Name <address>")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "local LLM inference daemon that is exact to the bit")
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)

set(CPACK_COMPONENTS_ALL cpu library manual service debian mla ${gpu_components})
foreach(component CPU LIBRARY MANUAL SERVICE DEBIAN)
  set(CPACK_COMPONENT_${component}_GROUP main)
endforeach()
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC RENAME copyright COMPONENT debian EXCLUDE_FROM_ALL)
install(FILES ${PROJECT_SOURCE_DIR}/deploy/systemd/lockstep.conf DESTINATION /etc/lockstep
        PERMISSIONS OWNER_READ OWNER_WRITE COMPONENT debian EXCLUDE_FROM_ALL)
# Debian's zsh does not look in /usr/share/zsh/site-functions.
install(FILES ${LKS_ZSH_COMPLETION} DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/vendor-completions
        COMPONENT debian EXCLUDE_FROM_ALL)

set(CPACK_DEBIAN_MAIN_PACKAGE_NAME lockstep)
set(CPACK_DEBIAN_MAIN_DESCRIPTION "The command, the daemon, its CPU worker, liblockstep and a systemd service.")
set(CPACK_DEBIAN_MAIN_PACKAGE_DEPENDS ca-certificates)
set(CPACK_DEBIAN_MAIN_PACKAGE_SUGGESTS "lockstep-cuda, lockstep-hip")
set(CPACK_DEBIAN_MAIN_PACKAGE_CONTROL_EXTRA ${here}/conffiles ${here}/postinst ${here}/prerm ${here}/triggers)

set(CPACK_DEBIAN_MLA_DESCRIPTION "liblockstep_mla: DeepSeek V4's sparse attention, forward and backward.")

# The CUDA runtime is linked in, and it loads the driver, which is the machine's owner's to choose.
set(CPACK_DEBIAN_CUDA_DESCRIPTION "The worker for NVIDIA GPUs. It needs their driver, but no CUDA toolkit.")
set(CPACK_DEBIAN_CUDA_PACKAGE_DEPENDS "lockstep (= ${PROJECT_VERSION})")

# dpkg-shlibdeps finds the runtime of a distribution, but AMD's own packages tell it nothing.
set(CPACK_DEBIAN_HIP_DESCRIPTION "The worker for AMD GPUs. It needs the ROCm runtime that it was built with.")
set(CPACK_DEBIAN_HIP_PACKAGE_DEPENDS "lockstep (= ${PROJECT_VERSION})")
if(LOCKSTEP_HIP_RUNTIME MATCHES "^/opt/rocm")
  set(CPACK_DEBIAN_HIP_PACKAGE_RECOMMENDS hip-runtime-amd)
  set(CPACK_DEBIAN_MLA_PACKAGE_RECOMMENDS hip-runtime-amd)
endif()

include(CPack)
