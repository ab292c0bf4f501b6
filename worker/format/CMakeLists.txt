add_library(lks_format STATIC
  file.c gguf.c gguf_value.c identity.c safetensors.c scaled.c settings.c source.c text.c)
target_link_libraries(lks_format PUBLIC lks_base lks_kernels PkgConfig::JANSSON PkgConfig::XXHASH)
