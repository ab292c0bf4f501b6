/* The API's own reading and writing of JSON. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "daemon/api/json_read.h"
#include "daemon/text/json_write.h"

static void test_floats_are_short(void **state) {
    (void)state;
    static const struct {
        float value;
        const char *text;
    } cases[] = {{0.1f, "0.1"},
                 {-1.25f, "-1.25"},
                 {0.0f, "0.0"},
                 {-0.0f, "-0.0"},
                 {-1e30f, "-1e+30"},
                 {16777216.0f, "16777216.0"},
                 {1.0f / 3, "0.33333334"},
                 {NAN, "null"},
                 {-INFINITY, "-3.4028235e+38"}};
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_buffer out = {0};
        lks_write_float(&out, cases[i].value);
        assert_string_equal(out.data, cases[i].text);
        lks_buffer_free(&out);
    }
}

static void test_floats_read_back_to_the_same_bits(void **state) {
    (void)state;
    lks_buffer out = {0};
    for (uint64_t wide = 0; wide <= UINT32_MAX; wide += 40009) {
        union {
            uint32_t bits;
            float value;
        } sent = {.bits = (uint32_t)wide}, received;
        if (!isfinite(sent.value))
            continue;
        lks_buffer_truncate(&out, 0);
        lks_write_float(&out, sent.value);
        received.value = (float)strtod(out.data, NULL);
        assert_int_equal(received.bits, sent.bits);
    }
    lks_buffer_free(&out);
}

static void test_strings_are_valid_and_on_one_line(void **state) {
    (void)state;
    static const char bytes[] = "\"\\\n\0\x1F\xC3\xA9\xE2\x80\xA8\xE2\x80\xA6\xC2\x85\xFF\xF0\x9F";
    lks_buffer out = {0};
    lks_write_string(&out, bytes, sizeof bytes - 1);
    assert_string_equal(out.data,
                        "\"\\\"\\\\\\n\\u0000\\u001f\xC3\xA9\\u2028\xE2\x80\xA6\\u0085\\ufffd\\ufffd\"");
    lks_buffer_free(&out);
}

static void test_parsing(void **state) {
    (void)state;
    static const struct {
        const char *name, *text, *meaning; /* NULL: refused */
    } cases[] = {
        {"a high half at the end", "\"a\\ud83d\"", "\"a\\uFFFD\""},
        {"a low half alone", "\"\\uDE00b\"", "\"\\uFFFDb\""},
        {"a half before a pair", "\"\\ud83d\\ud83d\\ude00\"", "\"\\uFFFD\\uD83D\\uDE00\""},
        {"a half before another escape", "\"\\ud83d\\u0041\\n\"", "\"\\uFFFDA\\n\""},
        {"a half in a key", "{\"\\ud83d\":1}", "{\"\\uFFFD\":1}"},
        {"an escaped backslash is no escape", "[\"\\\\ud83d\",\"\\ud83d\"]", "[\"\\\\ud83d\",\"\\uFFFD\"]"},
        {"NUL", "\"a\\u0000b\"", "\"a\\u0000b\""},
        {"a byte order mark", "\xEF\xBB\xBF{}", "{}"},
        {"a huge integer", "[100000000000000000000,-5,\"100000000000000000000\"]",
         "[1e20,-5,\"100000000000000000000\"]"},
        {"nothing", "", NULL},
        {"a cut escape", "\"\\ud8", NULL},
        {"a last backslash", "\"\\", NULL},
        {"invalid UTF-8", "\"\xFF\"", NULL},
        {"two values", "{}{}", NULL},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_error error = {0};
        json_t *value = lks_parse_json(cases[i].text, strlen(cases[i].text), &error);
        char *meaning = value ? json_dumps(value, JSON_COMPACT | JSON_ENSURE_ASCII | JSON_ENCODE_ANY) : NULL;
        bool as_expected = cases[i].meaning ? meaning && strcmp(meaning, cases[i].meaning) == 0
                                            : !value && error.code == LKS_EINVAL;
        if (!as_expected)
            fail_msg("%s: %s", cases[i].name, meaning ? meaning : error.text);
        free(meaning);
        json_decref(value);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_floats_are_short),
        cmocka_unit_test(test_floats_read_back_to_the_same_bits),
        cmocka_unit_test(test_strings_are_valid_and_on_one_line),
        cmocka_unit_test(test_parsing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
