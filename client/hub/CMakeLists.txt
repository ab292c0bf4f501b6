pkg_check_modules(HUB_DEPENDENCIES REQUIRED IMPORTED_TARGET GLOBAL libcurl libcrypto)

add_library(lks_hub STATIC blob.c cache.c checkpoint.c disk.c http.c progress.c pull.c quant.c remote.c remove.c
            repository.c resolve.c settings.c)
target_link_libraries(lks_hub PUBLIC lks_base PRIVATE PkgConfig::HUB_DEPENDENCIES PkgConfig::JANSSON)
