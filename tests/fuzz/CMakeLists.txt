# One program for every target. Only tests/fuzz/run builds it, and says where libFuzzer is.
set(LOCKSTEP_LIBFUZZER "" CACHE FILEPATH "libFuzzer's static library")

file(GLOB targets CONFIGURE_DEPENDS targets/*.c)
add_executable(lockstep-fuzz EXCLUDE_FROM_ALL check.c input.c main.c masks.c model.c vocabulary.c ${targets}
               ../../worker/batch.c ../../worker/session.c)
target_compile_definitions(lockstep-fuzz PRIVATE LKS_SOURCE_FOLDER="${PROJECT_SOURCE_DIR}")
target_link_libraries(lockstep-fuzz PRIVATE lks_api lks_disk lks_drafter lks_proto PkgConfig::XXHASH
                      ${LOCKSTEP_LIBFUZZER} stdc++ m)
target_link_options(lockstep-fuzz PRIVATE -Wl,--wrap=lks_j_protect)
