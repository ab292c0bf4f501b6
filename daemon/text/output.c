#include "daemon/text/output.h"

#include <stdlib.h>
#include <string.h>

#include "proto/utf8.h"

size_t lks_utf8_repair(lks_buffer *out, const char *bytes, size_t size, bool last) {
    size_t at = 0, copied = 0, length = 0;
    for (; at < size; at += length) {
        lks_utf8_status status = lks_utf8_next(bytes + at, size - at, &length);
        if (status == LKS_UTF8_VALID)
            continue;
        if (status == LKS_UTF8_INCOMPLETE && !last)
            break;
        lks_buffer_append(out, bytes + copied, at - copied);
        lks_buffer_puts(out, "\xEF\xBF\xBD");
        copied = at + length;
    }
    if (at > copied)
        lks_buffer_append(out, bytes + copied, at - copied);
    return at;
}

bool lks_output_init(lks_output *output, const lks_stops *stops) {
    *output = (lks_output){.stops = stops, .matched = calloc(stops->count + 1, sizeof(uint32_t))};
    return output->matched != NULL;
}

/* Searches the held text from `from` on, and returns how much of it can be released. */
static size_t settle(lks_output *output, size_t from, bool last) {
    const lks_buffer *held = &output->held;
    for (size_t at = from; at < held->size; at++) {
        output->stopped_by = lks_stops_advance(output->stops, output->matched, held->data[at]);
        if (output->stopped_by)
            return at + 1 - output->stopped_by->size;
    }
    if (last)
        memset(output->matched, 0, output->stops->count * sizeof *output->matched);
    return held->size - lks_stops_undecided(output->stops, output->matched);
}

bool lks_output_push(lks_output *output, const char *bytes, size_t size, bool last, lks_buffer *released) {
    if (output->stopped_by)
        return true;
    size_t searched = output->held.size;
    if (!lks_buffer_append(&output->raw, bytes, size))
        return false;
    lks_buffer_consume(&output->raw,
                       lks_utf8_repair(&output->held, output->raw.data, output->raw.size, last));
    if (output->held.failed)
        return false;
    size_t settled = settle(output, searched, last);
    if (settled > 0) {
        lks_buffer_append(released, output->held.data, settled);
        lks_buffer_consume(&output->held, settled);
    }
    return !released->failed;
}

void lks_output_free(lks_output *output) {
    free(output->matched);
    lks_buffer_free(&output->raw);
    lks_buffer_free(&output->held);
    *output = (lks_output){0};
}
