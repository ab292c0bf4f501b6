/* Checks that every target makes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/utf8.h"
#include "tests/fuzz/fuzz.h"

/* libFuzzer keeps an input that sets a new one of these. In a build without coverage, they are all that
 * guides it: there is one for each wording of a refusal. */
__attribute__((section("__libfuzzer_extra_counters"), used, aligned(64))) static uint8_t outcomes[1024];

void fail_check(const char *file, int line, const char *condition) {
    fprintf(stderr, "ERROR: %s:%d: this does not hold: %s\n", file, line, condition);
    abort();
}

bool is_utf8(const char *bytes, size_t size) {
    for (size_t at = 0, length = 0; at < size; at += length)
        if (lks_utf8_next(bytes + at, size - at, &length) != LKS_UTF8_VALID)
            return false;
    return true;
}

bool are_equal(const lks_buffer *a, const lks_buffer *b) {
    return a->size == b->size && (a->size == 0 || memcmp(a->data, b->data, a->size) == 0);
}

/* Of the first words, since later ones tend to quote the input. */
static size_t wording_of(const char *text) {
    size_t hash = 0;
    for (size_t n_letters = 0; *text && n_letters < 24; text++)
        if (*text >= 'a' && *text <= 'z')
            hash = hash * 31 + (size_t)*text, n_letters++;
    return hash % LKS_COUNT(outcomes);
}

bool accepted(bool ok, const lks_error *err) {
    outcomes[ok ? 0 : wording_of(err->text)] = 1;
    if (!ok)
        CHECK(err->code != LKS_OK && err->text[0] && is_utf8(err->text, strlen(err->text)) &&
              !strpbrk(err->text, "\r\n\x1B"));
    return ok;
}
