#include "proto/log.h"

#include <stdarg.h>
#include <stdio.h>

#include "proto/utf8.h"

static const char *log_program = "lockstep";
static lks_log_level log_most = LKS_LOG_INFO;

void lks_log_setup(const char *program, lks_log_level most) {
    log_program = program;
    log_most = most;
}

void lks_log(lks_log_level level, const char *format, ...) {
    static const char *const labels[] = {"error: ", "warning: ", "", "debug: "};
    if (level > log_most)
        return;
    char line[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    lks_utf8_clean_line(line);
    fprintf(stderr, "%s: %s%s\n", log_program, labels[level], line);
}
