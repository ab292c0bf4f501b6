/* daemon/text/json_write.h: JSON written straight into a buffer, as a tree per token costs too much. */
#ifndef LKS_DAEMON_TEXT_JSON_WRITE_H
#define LKS_DAEMON_TEXT_JSON_WRITE_H

#include <jansson.h>
#include <stdint.h>

#include "proto/buffer.h"

/* Bytes that form no character are written as U+FFFD. */
void lks_write_string(lks_buffer *out, const char *bytes, size_t size);
void lks_write_escaped(lks_buffer *out, const char *bytes, size_t size); /* the same, without quotes */
void lks_write_json(lks_buffer *out, const json_t *value);               /* NULL is written as null */
void lks_write_text(lks_buffer *out, const char *text);                  /* NULL is written as null */
/* The fewest digits that read back as the same f32. JSON has no infinity, so the largest f32 stands in, and
 * NaN is null. */
void lks_write_float(lks_buffer *out, float value);
void lks_write_count(lks_buffer *out, uint64_t value);
void lks_write_ids(lks_buffer *out, const uint32_t *ids, size_t n_ids);
const char *lks_json_bool(bool value);

/* A list can be gathered in a buffer of its own: call lks_next_item before writing each item to it. */
lks_buffer *lks_next_item(lks_buffer *items);
/* Writes `before` and then the items in brackets, and leaves them empty. */
void lks_write_list(lks_buffer *out, const char *before, lks_buffer *items);

#endif
