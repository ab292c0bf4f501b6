add_subdirectory(hub)

pkg_check_modules(CURL REQUIRED IMPORTED_TARGET GLOBAL libcurl>=7.66)
pkg_check_modules(EDIT REQUIRED IMPORTED_TARGET libedit)
set(system_libraries PkgConfig::CURL PkgConfig::JANSSON Threads::Threads ${CMAKE_DL_LIBS})
set(system_flags "-lcurl -ljansson -lpthread -ldl") # the same, for programs built elsewhere

# What the library and the command share.
add_library(lks_client STATIC lib/calls.c lib/cancel.c lib/endpoint.c lib/generate.c lib/http.c lib/json.c
            lib/logits.c lib/private_daemon.c)
target_link_libraries(lks_client PUBLIC lks_options ${system_libraries})

add_library(lks_public OBJECT lib/public_client.c lib/public_request.c)
target_link_libraries(lks_public PRIVATE lks_client)

add_library(liblockstep SHARED $<TARGET_OBJECTS:lks_public>)
target_link_libraries(liblockstep PRIVATE lks_client)
target_link_options(liblockstep PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/lib/exports.map)
set_target_properties(liblockstep PROPERTIES OUTPUT_NAME lockstep EXPORT_NAME lockstep VERSION 1.0.0 SOVERSION 1
                      LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/lib/exports.map)

# The archive holds one prelinked object, in which every symbol but the public ones is local.
add_custom_command(
  OUTPUT lockstep.o
  COMMAND ${CMAKE_LINKER} -r -o lockstep.o $<TARGET_OBJECTS:lks_public> $<TARGET_FILE:lks_client>
          $<TARGET_FILE:lks_options> $<TARGET_FILE:lks_base>
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=lockstep_* lockstep.o
  DEPENDS lks_public $<TARGET_OBJECTS:lks_public> lks_client lks_options lks_base
  COMMAND_EXPAND_LISTS VERBATIM)
add_library(liblockstep_static STATIC lockstep.o)
target_link_libraries(liblockstep_static INTERFACE "$<BUILD_INTERFACE:${system_libraries}>"
                      "$<INSTALL_INTERFACE:${system_flags}>")
set_target_properties(liblockstep_static PROPERTIES OUTPUT_NAME lockstep EXPORT_NAME static LINKER_LANGUAGE C
                      ARCHIVE_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})

lks_install_library(lockstep TARGETS liblockstep liblockstep_static COMPONENT library
                    DESCRIPTION "Streams text and logits from a Lockstep daemon" STATIC_NEEDS "${system_flags}")

add_executable(lockstep
  cli/main.c cli/daemon_flags.c cli/facts.c cli/io.c cli/seeded_ids.c cli/session.c cli/signals.c
  cli/run.c cli/answer.c cli/chat.c cli/editor.c
  cli/check.c cli/check/paths.c cli/check/prover.c cli/check/rings.c cli/check/trial.c
  cli/check/cache.c cli/check/daemons.c cli/check/drafts.c cli/check/experts.c cli/check/guess.c
  cli/check/devices.c cli/check/kill.c cli/check/report.c
  cli/bench.c cli/timing.c
  cli/logits.c cli/npy.c
  cli/ls.c cli/pull.c cli/rm.c cli/serve.c cli/status.c cli/stop.c cli/tokenize.c)
target_link_libraries(lockstep PRIVATE lks_client lks_hub PkgConfig::EDIT PkgConfig::XXHASH)
