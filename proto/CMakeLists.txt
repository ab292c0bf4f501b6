add_library(lks_base STATIC buffer.c error.c log.c utf8.c vocabulary.c)

add_library(lks_options STATIC
  config.c config_line.c options.c option_help.c option_table.c option_values.c option_worker.c paths.c private.c)
target_link_libraries(lks_options PUBLIC lks_base)

# nng's own CMake package asks for mbedtls on some systems, though the shared library does not need it.
find_path(NNG_INCLUDE_DIR nng/nng.h REQUIRED)
find_library(NNG_LIBRARY nng REQUIRED)
# Debian 13's msgpack-c.pc names a relative include folder, which CMake refuses.
find_path(MSGPACK_INCLUDE_DIR msgpack.h REQUIRED)
find_library(MSGPACK_LIBRARY NAMES msgpack-c msgpackc REQUIRED)
add_library(lks_proto STATIC arena.c codec.c link.c messages.c)
target_include_directories(lks_proto SYSTEM PRIVATE ${NNG_INCLUDE_DIR} ${MSGPACK_INCLUDE_DIR})
target_link_libraries(lks_proto PUBLIC lks_base PRIVATE ${NNG_LIBRARY} ${MSGPACK_LIBRARY} Threads::Threads)
