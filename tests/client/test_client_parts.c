/* Addresses and JSON. Nothing here opens a connection. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "client/lib/endpoint.h"
#include "client/lib/json.h"

static void test_addresses(void **state) {
    (void)state;
    static const struct {
        const char *address, *name; /* no name: it is refused */
        bool is_socket, is_local;
    } cases[] = {
        {"/run/x.sock", "/run/x.sock", true, true},
        {"x.sock", "x.sock", true, true},
        {"./odd:80", "./odd:80", true, true},
        {"localhost:8080", "http://localhost:8080", false, true},
        {"http://127.3.2.1:1/", "http://127.3.2.1:1", false, true},
        {"HTTP://LocalHost:1/v1/", "HTTP://LocalHost:1", false, true},
        {"[::1]:8080", "http://[::1]:8080", false, true},
        {"http://0.0.0.0:1", "http://0.0.0.0:1", false, true},
        {"https://models.example/llm", "https://models.example/llm", false, false},
        {"http://localhost.example:1", "http://localhost.example:1", false, false},
        {"", NULL, false, false},
        {"http://", NULL, false, false},
        {"http://a b:1", NULL, false, false},
        {"http://localhost:99999", NULL, false, false},
        {"ftp://models.example", NULL, false, false},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_endpoint endpoint;
        bool ok = lks_endpoint_parse(&endpoint, cases[i].address, NULL, NULL);
        if (ok != (cases[i].name != NULL) ||
            (ok &&
             (strcmp(lks_endpoint_name(&endpoint), cases[i].name) != 0 ||
              (*endpoint.socket != '\0') != cases[i].is_socket || endpoint.is_local != cases[i].is_local)))
            fail_msg("'%s'", cases[i].address);
    }
}

static void test_what_does_not_fit_is_refused(void **state) {
    (void)state;
    lks_endpoint endpoint;
    lks_error err;
    char text[2000] = {0};
    memset(text, 'x', 108);
    assert_false(lks_endpoint_parse(&endpoint, text, NULL, &err));
    assert_non_null(strstr(err.text, "107"));
    memset(text, 'x', sizeof text - 1);
    assert_false(lks_endpoint_parse(&endpoint, "s", text, &err));
    assert_false(lks_endpoint_parse(&endpoint, "s", "key\r", &err));
    assert_non_null(strstr(err.text, "control character"));
}

static void test_nul_in_a_key(void **state) {
    (void)state;
    json_t *value = lks_json_parse("{\"a\\\"\\u0000\" :\"\\u0000\",\"\\\\u0000\":2}");
    assert_int_equal(json_string_length(json_object_get(value, "a\"\xEF\xBF\xBD")), 1);
    assert_int_equal(lks_json_count(value, "\\u0000"), 2);
    json_decref(value);
    assert_null(lks_json_parse("{\"\\u0000\":\"cut\\"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_addresses),
        cmocka_unit_test(test_what_does_not_fit_is_refused),
        cmocka_unit_test(test_nul_in_a_key),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
