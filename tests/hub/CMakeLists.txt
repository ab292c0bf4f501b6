add_executable(hub_tool hub_tool.c)
target_link_libraries(hub_tool PRIVATE lks_hub)
