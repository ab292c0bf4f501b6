set(table "")
foreach(file index.html page.css daemon.js chat.js charts.js monitor.js)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} bytes HEX)
  string(REGEX REPLACE "(..)" "'\\\\x\\1'," bytes "${bytes}")
  string(APPEND table "    {\"${file}\", (const char[]){${bytes} 0}},\n")
endforeach()
file(CONFIGURE OUTPUT files.c @ONLY CONTENT
     "#include \"daemon/page/page.h\"\nconst lks_page_file lks_page_files[] = {\n@table@    {NULL, NULL}};\n")

add_library(lks_page STATIC page.c ${CMAKE_CURRENT_BINARY_DIR}/files.c)
target_link_libraries(lks_page PUBLIC lks_http)
