#include "client/hub/progress.h"

#include "proto/error.h"
#include "proto/utf8.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

static const double TERMINAL_INTERVAL = 0.1, LOG_INTERVAL = 10;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

lks_hub_size lks_hub_format_size(uint64_t bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 999.95 && unit + 1 < LKS_COUNT(units); unit++)
        value /= 1000;
    lks_hub_size size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit > 0, value, units[unit]);
    return size;
}

void lks_hub_note(FILE *out, const char *format, ...) {
    if (!out)
        return;
    char line[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    lks_utf8_clean_line(line);
    fprintf(out, "%s\n", line);
    fflush(out);
}

static int terminal_width(FILE *out) {
    struct winsize window;
    return ioctl(fileno(out), TIOCGWINSZ, &window) == 0 && window.ws_col > 0 ? window.ws_col : 80;
}

static void describe(char *figures, size_t capacity, const lks_hub_progress *progress) {
    uint64_t gained = progress->done > progress->done_at_start ? progress->done - progress->done_at_start : 0;
    double rate = (double)gained / (progress->shown - progress->started + 1e-6);
    char remaining[48] = "";
    if (rate >= 1 && progress->done < progress->total) {
        uint64_t seconds = (uint64_t)((double)(progress->total - progress->done) / rate);
        snprintf(remaining, sizeof remaining, ", %llu:%02u left", (unsigned long long)(seconds / 60),
                 (unsigned)(seconds % 60));
    }
    int percent = progress->total ? (int)(100 * (double)progress->done / (double)progress->total) : 100;
    snprintf(figures, capacity, "%d%% of %s, %s/s%s", percent, lks_hub_format_size(progress->total).text,
             lks_hub_format_size((uint64_t)rate).text, remaining);
}

static void show(lks_hub_progress *progress) {
    char figures[128], line[512];
    progress->shown = now();
    progress->visible = true;
    describe(figures, sizeof figures, progress);
    if (!progress->terminal) {
        lks_hub_note(progress->out, "%s %s: %s", progress->verb, progress->file, figures);
        return;
    }
    /* A line that wraps cannot be redrawn. The end of a file's name tells shards and quants apart. */
    int width = terminal_width(progress->out) - 1;
    int room = width - (int)(strlen(progress->verb) + strlen(figures) + strlen(" : "));
    size_t length = strlen(progress->file), kept = room > 0 ? (size_t)room : 0;
    snprintf(line, sizeof line, "%s %s: %s", progress->verb,
             progress->file + (length > kept ? length - kept : 0), figures);
    lks_utf8_clean_line(line);
    fprintf(progress->out, "\r%.*s\033[K", width, line);
    fflush(progress->out);
}

void lks_hub_progress_begin(lks_hub_progress *progress, FILE *out, const char *verb, const char *file,
                            uint64_t done, uint64_t total) {
    const char *term = getenv("TERM");
    double time = now();
    *progress = (lks_hub_progress){
        .out = out,
        .verb = verb,
        .file = file,
        .done = done,
        .total = total,
        .done_at_start = done,
        .started = time,
        .shown = time,
        .terminal = out && isatty(fileno(out)) && !(term && strcmp(term, "dumb") == 0),
    };
}

void lks_hub_progress_update(lks_hub_progress *progress, uint64_t done) {
    progress->done = done;
    if (progress->out && now() - progress->shown >= (progress->terminal ? TERMINAL_INTERVAL : LOG_INTERVAL))
        show(progress);
}

void lks_hub_progress_end(lks_hub_progress *progress) {
    if (!progress->visible)
        return;
    show(progress);
    if (progress->terminal)
        fputc('\n', progress->out);
    progress->visible = false;
}
