/* daemon/api/json_read.h: a request's JSON and its fields. A field that is missing or null leaves its
 * variable as it was; one of the wrong type or range is a problem that names it. */
#ifndef LKS_DAEMON_API_JSON_READ_H
#define LKS_DAEMON_API_JSON_READ_H

#include <stdint.h>

#include "daemon/api/problem.h"
#include "daemon/text/json_parse.h"

bool lks_read_bool(const json_t *object, const char *name, bool *value, lks_problem *problem);
bool lks_read_integer(const json_t *object, const char *name, int64_t least, int64_t most, int64_t *value,
                      lks_problem *problem);
bool lks_read_count(const json_t *object, const char *name, uint32_t least, uint32_t most, uint32_t *value,
                    lks_problem *problem);
bool lks_read_float(const json_t *object, const char *name, double least, double most, float *value,
                    lks_problem *problem);
/* type is JSON_OBJECT, JSON_ARRAY or JSON_STRING. */
bool lks_read_typed(const json_t *object, const char *name, json_type type, json_t **value,
                    lks_problem *problem);
/* Appends a list of token ids below `vocab` to ids, as uint32_t. `name` is the field that holds it. */
bool lks_read_ids(const json_t *list, const char *name, uint32_t vocab, lks_buffer *ids,
                  lks_problem *problem);

#endif
