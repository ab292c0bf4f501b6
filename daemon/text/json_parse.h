/* daemon/text/json_parse.h: JSON as clients and models write it. */
#ifndef LKS_DAEMON_TEXT_JSON_PARSE_H
#define LKS_DAEMON_TEXT_JSON_PARSE_H

#include <jansson.h>

#include "proto/error.h"

#define LKS_MOST_JSON_DEPTH 256

/* Beyond what jansson takes: a byte order mark, half a surrogate pair (read as U+FFFD), and integers past 64
 * bits (read as reals). NULL on failure. */
json_t *lks_parse_json(const char *text, size_t size, lks_error *err);

/* NULL if the object is NULL, or the member is missing or null. */
json_t *lks_field(const json_t *object, const char *name);
/* True only for a string that is exactly `text`. */
bool lks_is_text(const json_t *value, const char *text);
/* A string's text, and otherwise "". */
const char *lks_text_of(const json_t *value);

#endif
