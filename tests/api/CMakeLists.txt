lks_add_test(test_api_json SOURCES test_api_json.c LIBRARIES lks_api)
lks_add_test(test_http_server SOURCES test_http_server.c LIBRARIES lks_http)
lks_add_test(test_output SOURCES test_output.c LIBRARIES lks_output)
