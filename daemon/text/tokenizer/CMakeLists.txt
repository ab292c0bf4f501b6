pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)

add_library(lks_tokenizer STATIC
  added.c bpe.c decode.c encode.c json_bulk.c json_pipeline.c load_gguf.c load_json.c pattern.c steps.c
  table.c tokenizer.c unicode.c)
target_link_libraries(lks_tokenizer
  PUBLIC lks_base
  PRIVATE PkgConfig::JANSSON PkgConfig::PCRE2 PkgConfig::UTF8PROC PkgConfig::XXHASH)
