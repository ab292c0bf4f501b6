#include "daemon/text/json_write.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/error.h"
#include "proto/utf8.h"

/* The escape for one character, or NULL if it stands for itself. */
static const char *escape_for(const char *character, size_t length, char space[8]) {
    /* Readers that split a stream into lines as Python does would break it at the last three. */
    static const char *const escapes[][2] = {{"\"", "\\\""},
                                             {"\\", "\\\\"},
                                             {"\n", "\\n"},
                                             {"\r", "\\r"},
                                             {"\t", "\\t"},
                                             {"\xC2\x85", "\\u0085"},
                                             {"\xE2\x80\xA8", "\\u2028"},
                                             {"\xE2\x80\xA9", "\\u2029"}};
    for (size_t i = 0; i < LKS_COUNT(escapes); i++)
        if (escapes[i][0][0] == character[0] && strncmp(escapes[i][0], character, length) == 0)
            return escapes[i][1];
    if ((unsigned char)character[0] >= ' ')
        return NULL;
    snprintf(space, 8, "\\u%04x", (unsigned char)character[0]);
    return space;
}

void lks_write_escaped(lks_buffer *out, const char *bytes, size_t size) {
    size_t copied = 0, length = 0;
    for (size_t at = 0; at < size; at += length) {
        char space[8];
        const char *escape = lks_utf8_next(bytes + at, size - at, &length) == LKS_UTF8_VALID
                                 ? escape_for(bytes + at, length, space)
                                 : "\\ufffd";
        if (escape) {
            lks_buffer_append(out, bytes + copied, at - copied);
            lks_buffer_puts(out, escape);
            copied = at + length;
        }
    }
    if (size > copied)
        lks_buffer_append(out, bytes + copied, size - copied);
}

void lks_write_string(lks_buffer *out, const char *bytes, size_t size) {
    lks_buffer_puts(out, "\"");
    lks_write_escaped(out, bytes, size);
    lks_buffer_puts(out, "\"");
}

/* jansson leaves U+2028 and its like as they are, and outside strings it writes only ASCII. */
static int append_dumped(const char *bytes, size_t size, void *context) {
    for (size_t at = 0, length = 0; at < size; at += length) {
        lks_utf8_next(bytes + at, size - at, &length);
        if (length > 1)
            lks_write_escaped(context, bytes + at, length);
        else
            lks_buffer_append(context, bytes + at, 1);
    }
    return 0;
}

void lks_write_json(lks_buffer *out, const json_t *value) {
    if (value)
        out->failed |= json_dump_callback(value, append_dumped, out, JSON_COMPACT | JSON_ENCODE_ANY) != 0;
    else
        lks_buffer_puts(out, "null");
}

void lks_write_text(lks_buffer *out, const char *text) {
    if (text)
        lks_write_string(out, text, strlen(text));
    else
        lks_buffer_puts(out, "null");
}

void lks_write_float(lks_buffer *out, float value) {
    if (isinf(value))
        value = value < 0 ? -FLT_MAX : FLT_MAX;
    char text[32] = "null";
    /* %g drops trailing zeros, so FLT_DIG digits cover all shorter forms. Clients read a double and then
     * narrow it, which rounds twice, so both ways must agree. */
    for (int digits = FLT_DIG; !isnan(value) && digits <= FLT_DECIMAL_DIG; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, (double)value);
        if ((float)strtod(text, NULL) == value && strtof(text, NULL) == value)
            break;
    }
    lks_buffer_puts(out, text);
    /* Typed readers take "0" for an integer, and lose the sign of "-0". */
    if (!strpbrk(text, ".en"))
        lks_buffer_puts(out, ".0");
}

void lks_write_count(lks_buffer *out, uint64_t value) {
    char digits[20];
    size_t first = sizeof digits;
    do {
        digits[--first] = (char)('0' + value % 10);
        value /= 10;
    } while (value > 0);
    lks_buffer_append(out, digits + first, sizeof digits - first);
}

void lks_write_ids(lks_buffer *out, const uint32_t *ids, size_t n_ids) {
    lks_buffer_puts(out, "[");
    for (size_t i = 0; i < n_ids; i++) {
        lks_buffer_puts(out, i > 0 ? "," : "");
        lks_write_count(out, ids[i]);
    }
    lks_buffer_puts(out, "]");
}

const char *lks_json_bool(bool value) {
    return value ? "true" : "false";
}

lks_buffer *lks_next_item(lks_buffer *items) {
    if (items->size > 0)
        lks_buffer_puts(items, ",");
    return items;
}

void lks_write_list(lks_buffer *out, const char *before, lks_buffer *items) {
    lks_buffer_puts(out, before);
    lks_buffer_puts(out, "[");
    lks_buffer_append(out, items->data, items->size);
    lks_buffer_puts(out, "]");
    out->failed |= items->failed;
    lks_buffer_truncate(items, 0);
}
