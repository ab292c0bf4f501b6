/* client/hub/progress.h: one line that redraws itself on a terminal, and a line now and then elsewhere. */
#ifndef LKS_CLIENT_HUB_PROGRESS_H
#define LKS_CLIENT_HUB_PROGRESS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

typedef struct {
    FILE *out; /* NULL for silence */
    const char *verb, *file;
    uint64_t done, total, done_at_start;
    double started, shown;
    bool terminal, visible;
} lks_hub_progress;

typedef struct {
    char text[16];
} lks_hub_size;

/* Such as "269.1 MB", in the hub's decimal units. */
lks_hub_size lks_hub_format_size(uint64_t bytes);
void lks_hub_note(FILE *out, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* verb and file are borrowed. Work that ends at once prints nothing. */
void lks_hub_progress_begin(lks_hub_progress *progress, FILE *out, const char *verb, const char *file,
                            uint64_t done, uint64_t total);
void lks_hub_progress_update(lks_hub_progress *progress, uint64_t done);
/* Completes the line, so that other text can follow. */
void lks_hub_progress_end(lks_hub_progress *progress);

#endif
