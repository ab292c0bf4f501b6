add_executable(write_manual bash.c fish.c main.c man.c offers.c zsh.c)
target_link_libraries(write_manual PRIVATE lks_options)
set_target_properties(write_manual PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

set(share ${PROJECT_BINARY_DIR}/share)
set(bash ${share}/bash-completion/completions)
set(zsh ${share}/zsh/site-functions)
set(fish ${share}/fish/vendor_completions.d)
set(LKS_ZSH_COMPLETION ${zsh}/_lockstep PARENT_SCOPE)
add_custom_command(
  OUTPUT ${share}/man/man1/lockstep.1
  COMMAND ${CMAKE_COMMAND} -E rm -rf ${share}
  COMMAND ${CMAKE_COMMAND} -E make_directory ${share}/man/man1 ${share}/man/man5 ${bash} ${zsh} ${fish}
  COMMAND write_manual ${share}
  COMMAND ${CMAKE_COMMAND} -E create_symlink lockstep ${bash}/lockstepd
  COMMAND ${CMAKE_COMMAND} -E create_symlink lockstep.fish ${fish}/lockstepd.fish
  DEPENDS write_manual COMMENT "Writing the man pages and the shells' completions" VERBATIM)
add_custom_target(manual ALL DEPENDS ${share}/man/man1/lockstep.1)

install(DIRECTORY ${share}/man/ TYPE MAN COMPONENT manual)
install(DIRECTORY ${share}/bash-completion ${share}/zsh ${share}/fish TYPE DATA COMPONENT manual)
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs/*.md ${PROJECT_SOURCE_DIR}/docs/*.svg)
install(FILES ${pages} TYPE DOC COMPONENT manual)
