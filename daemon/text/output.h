/* daemon/text/output.h: turns the bytes of generated tokens into text that is safe to send. What it releases
 * is whole UTF-8 characters, none of them part of a stop string, and does not depend on how the bytes were
 * cut into pieces. */
#ifndef LKS_DAEMON_TEXT_OUTPUT_H
#define LKS_DAEMON_TEXT_OUTPUT_H

#include "daemon/text/stops.h"
#include "proto/buffer.h"

typedef struct {
    const lks_stops *stops;
    uint32_t *matched;
    lks_buffer raw;             /* the start of a character */
    lks_buffer held;            /* characters that could begin a stop */
    const lks_stop *stopped_by; /* once set, nothing more is released */
} lks_output;

/* stops is borrowed. Returns false if memory ran out; the output must be freed either way. */
bool lks_output_init(lks_output *output, const lks_stops *stops);
/* Appends to `released` what the bytes settle. With `last`, nothing is held back: an unfinished character
 * becomes U+FFFD, and later bytes start a new text. Returns false if memory ran out. */
bool lks_output_push(lks_output *output, const char *bytes, size_t size, bool last, lks_buffer *released);
void lks_output_free(lks_output *output); /* Accepts a zeroed one. */

/* Appends bytes to out, with U+FFFD for each run that forms no character, and returns how many it used: all
 * of them if `last`, else all but an unfinished character. */
size_t lks_utf8_repair(lks_buffer *out, const char *bytes, size_t size, bool last);

#endif
