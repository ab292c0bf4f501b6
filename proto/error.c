#include "proto/error.h"

#include <stdarg.h>
#include <stdio.h>

#include "proto/utf8.h"

void lks_error_set(lks_error *err, lks_code code, const char *format, ...) {
    if (!err)
        return;
    lks_error made = {.code = code};
    va_list args;
    va_start(args, format);
    vsnprintf(made.text, sizeof made.text, format, args);
    va_end(args);
    lks_utf8_clean_line(made.text);
    *err = made;
}
