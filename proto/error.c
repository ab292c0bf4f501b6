#include "proto/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "proto/utf8.h"

#define DRAFT_BYTES 10000 /* two of the longest paths, and a sentence */

/* What makes a line long is a path, and the file's name and the cause come after that. */
static void drop_middle(char *text, size_t room) {
    static const char gap[] = "...";
    size_t length = strlen(text), head = room / 4, tail = room - head - sizeof gap;
    if (length < room)
        return;
    memmove(text + head + strlen(gap), text + length - tail, tail + 1);
    memcpy(text + head, gap, sizeof gap - 1);
}

void lks_error_set(lks_error *err, lks_code code, const char *format, ...) {
    if (!err)
        return;
    char draft[DRAFT_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(draft, sizeof draft, format, args);
    va_end(args);
    drop_middle(draft, sizeof err->text);
    lks_utf8_clean_line(draft);
    *err = (lks_error){.code = code};
    memcpy(err->text, draft, strlen(draft));
}
