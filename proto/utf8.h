/* proto/utf8.h: UTF-8 validation, for text that crosses a process or reaches a terminal. */
#ifndef LKS_PROTO_UTF8_H
#define LKS_PROTO_UTF8_H

#include <stddef.h>

typedef enum {
    LKS_UTF8_VALID,
    LKS_UTF8_INVALID,    /* *length bytes stand for one U+FFFD */
    LKS_UTF8_INCOMPLETE, /* all the bytes are the valid start of a longer character */
} lks_utf8_status;

/* Classifies the first character of text[0, size), size >= 1, and sets *length to its bytes. */
lks_utf8_status lks_utf8_next(const char *text, size_t size, size_t *length);
/* Replaces control characters with spaces and invalid bytes with '?', so the string is one safe line. */
void lks_utf8_clean_line(char *text);

#endif
