#include "proto/utf8.h"

#include <string.h>

lks_utf8_status lks_utf8_next(const char *text, size_t size, size_t *length) {
    const unsigned char *bytes = (const unsigned char *)text;
    unsigned lead = bytes[0];
    *length = 1;
    if (lead < 0x80)
        return LKS_UTF8_VALID;
    if (lead < 0xC2 || lead > 0xF4)
        return LKS_UTF8_INVALID;
    size_t needed = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    /* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
    unsigned low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    unsigned high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    for (; *length < needed; ++*length) {
        if (*length == size)
            return LKS_UTF8_INCOMPLETE;
        if (bytes[*length] < low || bytes[*length] > high)
            return LKS_UTF8_INVALID;
        low = 0x80;
        high = 0xBF;
    }
    return LKS_UTF8_VALID;
}

void lks_utf8_clean_line(char *text) {
    size_t size = strlen(text), length = 0;
    for (size_t at = 0; at < size; at += length) {
        const unsigned char *bytes = (const unsigned char *)text + at;
        if (lks_utf8_next(text + at, size - at, &length) != LKS_UTF8_VALID)
            memset(text + at, '?', length);
        else if (bytes[0] < 0x20 || bytes[0] == 0x7F || (bytes[0] == 0xC2 && bytes[1] < 0xA0))
            memset(text + at, ' ', length);
    }
}
