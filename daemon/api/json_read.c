#include "daemon/api/json_read.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* ---- Parsing ---- */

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

json_t *lks_parse_json(const char *text, size_t size, lks_error *err) {
    const size_t flags = JSON_ALLOW_NUL | JSON_DECODE_ANY;
    if (size >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0) {
        text += 3;
        size -= 3;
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

/* ---- Fields ---- */

json_t *lks_field(const json_t *object, const char *name) {
    json_t *value = json_object_get(object, name);
    return json_is_null(value) ? NULL : value;
}

bool lks_is_text(const json_t *value, const char *text) {
    return json_is_string(value) && json_string_length(value) == strlen(text) &&
           strcmp(json_string_value(value), text) == 0;
}

/* Some clients write every number as a real. Past 2^53 a real has lost digits. */
static bool get_integer(const json_t *value, int64_t *integer) {
    double real = json_real_value(value);
    bool is_whole = json_is_real(value) && fabs(real) < 0x1p53 && real == (double)(int64_t)real;
    *integer = is_whole ? (int64_t)real : json_integer_value(value);
    return is_whole || json_is_integer(value);
}

bool lks_read_bool(const json_t *object, const char *name, bool *value, lks_problem *problem) {
    const json_t *field = lks_field(object, name);
    if (field && !json_is_boolean(field))
        return lks_invalid(problem, name, "%s must be true or false", name);
    if (field)
        *value = json_is_true(field);
    return true;
}

bool lks_read_integer(const json_t *object, const char *name, int64_t least, int64_t most, int64_t *value,
                      lks_problem *problem) {
    const json_t *field = lks_field(object, name);
    if (!field || (get_integer(field, value) && *value >= least && *value <= most))
        return true;
    if (most == INT64_MAX && least != INT64_MIN)
        return lks_invalid(problem, name, "%s must be an integer of at least %" PRId64, name, least);
    return lks_invalid(problem, name, "%s must be an integer from %" PRId64 " to %" PRId64, name, least,
                       most);
}

bool lks_read_count(const json_t *object, const char *name, uint32_t least, uint32_t most, uint32_t *value,
                    lks_problem *problem) {
    int64_t wide = *value;
    if (!lks_read_integer(object, name, least, most, &wide, problem))
        return false;
    *value = (uint32_t)wide;
    return true;
}

bool lks_read_float(const json_t *object, const char *name, double least, double most, float *value,
                    lks_problem *problem) {
    const json_t *field = lks_field(object, name);
    if (!field)
        return true;
    double number = json_number_value(field);
    if (!json_is_number(field) || number < least || number > most)
        return lks_invalid(problem, name, "%s must be a number from %g to %g", name, least, most);
    *value = (float)number;
    return true;
}

bool lks_read_typed(const json_t *object, const char *name, json_type type, json_t **value,
                    lks_problem *problem) {
    static const char *const kinds[] = {
        [JSON_OBJECT] = "an object", [JSON_ARRAY] = "a list", [JSON_STRING] = "a string"};
    json_t *field = lks_field(object, name);
    if (field && json_typeof(field) != type)
        return lks_invalid(problem, name, "%s must be %s", name, kinds[type]);
    if (field)
        *value = field;
    return true;
}

bool lks_read_ids(const json_t *list, const char *name, uint32_t vocab, lks_buffer *ids,
                  lks_problem *problem) {
    if (!json_is_array(list))
        return lks_invalid(problem, name, "%s must be a list of token ids", name);
    for (size_t i = 0; i < json_array_size(list); i++) {
        int64_t id = 0;
        if (!get_integer(json_array_get(list, i), &id))
            return lks_invalid(problem, name, "%s: item %zu is not a token id", name, i);
        if (id < 0 || id >= vocab)
            return lks_invalid(problem, name,
                               "%s: token id %" PRId64 " is outside the vocabulary of %u tokens", name, id,
                               vocab);
        if (!lks_buffer_append(ids, &(uint32_t){(uint32_t)id}, sizeof(uint32_t)))
            return lks_no_memory(problem);
    }
    return true;
}
