set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS deepseek4.jinja)
file(READ deepseek4.jinja template HEX)
string(REGEX REPLACE "(..)" "'\\\\x\\1'," template "${template}")
file(CONFIGURE OUTPUT deepseek4_template.c CONTENT "const char lks_deepseek4_template[] = {@template@ 0};\n" @ONLY)

add_library(lks_format STATIC
  direct.c file.c gguf.c gguf_value.c identity.c safetensors.c scaled.c settings.c source.c text.c
  ${CMAKE_CURRENT_BINARY_DIR}/deepseek4_template.c)
target_link_libraries(lks_format PUBLIC
  lks_base lks_kernels PkgConfig::JANSSON PkgConfig::URING PkgConfig::XXHASH)
