pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)

add_library(lks_jinja STATIC
  access.c builtins.c casing.c compare.c context.c dict.c expression.c format.c globals.c lexer.c
  literals.c loop.c methods.c number_filters.c operators.c parse_expression.c parse_statement.c
  print.c sequence_filters.c statement.c string_methods.c template.c tests.c text.c text_filters.c
  tojson.c value.c variables.c)
target_link_libraries(lks_jinja
  PUBLIC lks_base PkgConfig::JANSSON
  PRIVATE PkgConfig::UTF8PROC PkgConfig::XXHASH m)
