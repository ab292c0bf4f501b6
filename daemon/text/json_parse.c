#include "daemon/text/json_parse.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "proto/buffer.h"

#define ESCAPE_BYTES 6 /* \uXXXX */

/* 0xD800 or 0xDC00 if text starts with the escape of that half of a pair. text ends with NUL. */
static unsigned surrogate_half(const char *text) {
    char digits[5] = "";
    if (text[0] != '\\' || text[1] != 'u')
        return 0;
    for (size_t i = 0; i < 4; i++) {
        if (!isxdigit((unsigned char)text[2 + i]))
            return 0;
        digits[i] = text[2 + i];
    }
    unsigned half = (unsigned)strtoul(digits, NULL, 16) & 0xFC00;
    return half == 0xD800 || half == 0xDC00 ? half : 0;
}

/* Mends the string that opens at text[at] in place, and returns the offset just past it. */
static size_t mend_string(char *text, size_t size, size_t at) {
    for (at++; at < size && text[at] != '"';) {
        unsigned half = surrogate_half(text + at);
        if (half == 0xD800 && surrogate_half(text + at + ESCAPE_BYTES) == 0xDC00) {
            at += ESCAPE_BYTES + ESCAPE_BYTES;
            continue;
        }
        for (size_t i = 0; half != 0 && i < ESCAPE_BYTES; i++)
            text[at + i] = "\\ufffd"[i];
        at += text[at] == '\\' ? 2 : 1;
    }
    return at < size ? at + 1 : size;
}

static bool is_huge_integer(const char *number, size_t length) {
    char *end = NULL;
    errno = 0;
    (void)strtoll(number, &end, 10);
    return errno == ERANGE && end == number + length;
}

static void mend(lks_buffer *source, lks_buffer *out) {
    char *text = source->data;
    for (size_t at = 0, end = 0; at < source->size; at = end) {
        bool is_number = text[at] == '-' || isdigit((unsigned char)text[at]);
        if (text[at] == '"')
            end = mend_string(text, source->size, at);
        else
            end = at + 1 + (is_number ? strspn(text + at + 1, "0123456789+-.eE") : 0);
        lks_buffer_append(out, text + at, end - at);
        if (is_number && is_huge_integer(text + at, end - at))
            lks_buffer_puts(out, ".0");
    }
}

static bool is_too_deep(const char *text, size_t size) {
    size_t depth = 0;
    bool in_string = false;
    for (size_t at = 0; at < size && depth <= LKS_MOST_JSON_DEPTH; at++) {
        if (text[at] == '"')
            in_string = !in_string;
        else if (in_string)
            at += text[at] == '\\';
        else if (text[at] == '[' || text[at] == '{')
            depth++;
        else if (text[at] == ']' || text[at] == '}')
            depth -= depth > 0;
    }
    return depth > LKS_MOST_JSON_DEPTH;
}

json_t *lks_parse_json(const char *text, size_t size, lks_error *err) {
    const size_t flags = JSON_ALLOW_NUL | JSON_DECODE_ANY;
    if (size >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0) {
        text += 3;
        size -= 3;
    }
    if (is_too_deep(text, size)) {
        lks_error_set(err, LKS_EINVAL, "the JSON is nested deeper than the limit of %d", LKS_MOST_JSON_DEPTH);
        return NULL;
    }
    json_error_t fault;
    json_t *value = json_loadb(size > 0 ? text : "", size, flags, &fault);
    if (value)
        return value;
    lks_buffer source = {0}, mended = {0};
    if (lks_buffer_append(&source, text, size))
        mend(&source, &mended);
    if (mended.size > 0 && !mended.failed)
        value = json_loadb(mended.data, mended.size, flags, &fault);
    lks_buffer_free(&source);
    lks_buffer_free(&mended);
    if (!value)
        lks_error_set(err, LKS_EINVAL, "the body is not valid JSON: %s (line %d, column %d)", fault.text,
                      fault.line, fault.column);
    return value;
}

json_t *lks_field(const json_t *object, const char *name) {
    json_t *value = json_object_get(object, name);
    return json_is_null(value) ? NULL : value;
}

bool lks_is_text(const json_t *value, const char *text) {
    return json_is_string(value) && json_string_length(value) == strlen(text) &&
           strcmp(json_string_value(value), text) == 0;
}

const char *lks_text_of(const json_t *value) {
    return json_is_string(value) ? json_string_value(value) : "";
}
