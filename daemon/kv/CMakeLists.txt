pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
add_library(lks_kv STATIC eviction.c key.c pool.c)
target_link_libraries(lks_kv PUBLIC lks_base PRIVATE PkgConfig::CRYPTO)
