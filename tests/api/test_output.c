/* Stop strings and UTF-8 in text that arrives in pieces. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "daemon/text/output.h"
#include "proto/error.h"

#define BAD "\xEF\xBF\xBD"

typedef struct {
    const char *name;
    const char *stops[3];
    const char *pieces[5];
    const char *released[5]; /* after each piece; the last piece ends the text */
    const char *stopped_by;
} stream_case;

static const stream_case stream_cases[] = {
    {"a stop over four tokens", {"DEFGHIJ"}, {"DEF", "G", "HI", "J"}, {"", "", "", ""}, "DEFGHIJ"},
    {"a false start comes out whole",
     {"DEFGHIJ"},
     {"DEF", "G", "HI", "X", "!"},
     {"", "", "", "DEFGHIX", "!"},
     NULL},
    {"the earliest stop in a token wins", {"a", "is"}, {" The user is a"}, {" The user "}, "is"},
    {"the first to be completed wins", {"abcd", "bc"}, {"abcd"}, {"a"}, "bc"},
    {"the longest of those that end together wins", {"c", "abc"}, {"xab", "c"}, {"x", ""}, "abc"},
    {"a stop that overlaps its own start", {"aab"}, {"aa", "a", "b"}, {"", "a", ""}, "aab"},
    {"held text comes out at the end", {"END"}, {"the E", "N"}, {"the ", "EN"}, NULL},
    {"nothing follows a stop", {"."}, {"a.b", "c"}, {"a", ""}, "."},
    {"an empty stop is none", {""}, {"a", "b"}, {"a", "b"}, NULL},
    {"a character over two tokens", {NULL}, {"\xF0\x9F", "\x98\x80", ""}, {"", "\xF0\x9F\x98\x80", ""}, NULL},
    {"a character cut by the end", {NULL}, {"a\xF0\x9F"}, {"a" BAD}, NULL},
    {"a character cut by another", {NULL}, {"\xF0\x9F", "x"}, {"", BAD "x"}, NULL},
    {"stray, overlong and surrogate bytes",
     {NULL},
     {"\x80", "\xC0\xAF", "\xED\xA0\x80"},
     {BAD, BAD BAD, BAD BAD BAD},
     NULL},
    {"a stop that is a split character", {"\xC3\xA9"}, {"caf\xC3", "\xA9!"}, {"caf", ""}, "\xC3\xA9"},
    {"a character that shares a stop's first byte",
     {"\xC3\xA9"},
     {"\xC3", "\xA8", ""},
     {"", "\xC3\xA8", ""},
     NULL},
    {"a stop on the replacement character", {BAD}, {"a\xF0"}, {"a"}, BAD},
};

static void run_stream_case(const stream_case *test) {
    lks_stops stops = {0};
    for (size_t i = 0; i < LKS_COUNT(test->stops) && test->stops[i]; i++)
        assert_true(lks_stops_add(&stops, test->stops[i], (uint32_t)strlen(test->stops[i])));
    lks_output output;
    assert_true(lks_output_init(&output, &stops));
    for (size_t i = 0; i < LKS_COUNT(test->pieces) && test->pieces[i]; i++) {
        bool last = i + 1 == LKS_COUNT(test->pieces) || !test->pieces[i + 1];
        lks_buffer released = {0};
        assert_true(lks_output_push(&output, test->pieces[i], strlen(test->pieces[i]), last, &released));
        const char *text = released.data ? released.data : "";
        if (strcmp(text, test->released[i]) != 0)
            fail_msg("%s: piece %zu released \"%s\"", test->name, i, text);
        lks_buffer_free(&released);
    }
    const lks_stop *stop = output.stopped_by;
    if (stop && test->stopped_by ? stop->size != strlen(test->stopped_by) : stop || test->stopped_by)
        fail_msg("%s: ended by the wrong stop", test->name);
    lks_output_free(&output);
    lks_stops_free(&stops);
}

static void test_named_streams(void **state) {
    (void)state;
    for (size_t i = 0; i < LKS_COUNT(stream_cases); i++)
        run_stream_case(&stream_cases[i]);
}

static uint32_t draw(uint64_t *seed, uint32_t below) {
    *seed = *seed * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*seed >> 33) % below;
}

/* The size of the text before its first completed stop, by trying every end. */
static size_t size_before_stop(const lks_buffer *text, const lks_stops *stops) {
    for (size_t end = 1; end <= text->size; end++) {
        size_t longest = 0;
        for (size_t i = 0; i < stops->count; i++) {
            const lks_stop *stop = &stops->items[i];
            if (stop->size <= end && stop->size > longest &&
                memcmp(text->data + end - stop->size, stop->text, stop->size) == 0)
                longest = stop->size;
        }
        if (longest > 0)
            return end - longest;
    }
    return text->size;
}

static void add_random_stops(lks_stops *stops, uint64_t *seed) {
    static const char *const letters[] = {"a", "a", "b", "\xC3\xA9", BAD};
    for (uint32_t n = draw(seed, 4); n > 0; n--) {
        lks_buffer stop = {0};
        for (uint32_t length = 1 + draw(seed, 6); length > 0; length--)
            lks_buffer_puts(&stop, letters[draw(seed, LKS_COUNT(letters))]);
        assert_true(lks_stops_add(stops, stop.data, (uint32_t)stop.size));
        lks_buffer_free(&stop);
    }
}

static void assert_whole_characters(const lks_buffer *text) {
    lks_buffer repaired = {0};
    lks_utf8_repair(&repaired, text->data, text->size, true);
    assert_int_equal(repaired.size, text->size);
    if (text->size > 0)
        assert_memory_equal(repaired.data, text->data, text->size);
    lks_buffer_free(&repaired);
}

static void test_cuts_never_change_the_text(void **state) {
    (void)state;
    static const char alphabet[] = "aaaabb\xC3\xA9\xF0\x9F"; /* its NUL is drawn too */
    uint64_t seed = 1;
    for (int round = 0; round < 20000; round++) {
        lks_stops stops = {0};
        add_random_stops(&stops, &seed);
        char bytes[40];
        for (size_t i = 0; i < sizeof bytes; i++)
            bytes[i] = alphabet[draw(&seed, sizeof alphabet)];
        lks_buffer whole = {0}, joined = {0};
        lks_utf8_repair(&whole, bytes, sizeof bytes, true);

        lks_output output;
        assert_true(lks_output_init(&output, &stops));
        for (size_t at = 0, size = 0; at < sizeof bytes; at += size) {
            size = draw(&seed, 5);
            size = size < sizeof bytes - at ? size : sizeof bytes - at;
            assert_true(lks_output_push(&output, bytes + at, size, at + size == sizeof bytes, &joined));
            assert_whole_characters(&joined);
        }
        assert_int_equal(joined.size, size_before_stop(&whole, &stops));
        if (joined.size > 0)
            assert_memory_equal(joined.data, whole.data, joined.size);
        lks_output_free(&output);
        lks_buffer_free(&whole);
        lks_buffer_free(&joined);
        lks_stops_free(&stops);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_named_streams),
        cmocka_unit_test(test_cuts_never_change_the_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
