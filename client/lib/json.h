/* client/lib/json.h: the JSON that requests and replies share. */
#ifndef LKS_CLIENT_LIB_JSON_H
#define LKS_CLIENT_LIB_JSON_H

#include <jansson.h>
#include <stdint.h>

#include "proto/error.h"

#define lks_out_of_memory(err) lks_fail(err, LKS_ENOMEM, "out of memory")

/* NULL unless text is JSON. A NUL in a key, which a token among top_logprobs may be, reads as U+FFFD. */
json_t *lks_json_parse(const char *text);

/* Takes value, which may be the NULL of a failed constructor. */
bool lks_json_set(json_t *object, const char *key, json_t *value, lks_error *err);
/* Fails, naming `what` and the offset, unless the text is valid UTF-8. */
bool lks_json_set_text(json_t *object, const char *key, const char *text, size_t size, const char *what,
                       lks_error *err);
/* Appends to body["messages"]. */
bool lks_json_add_message(json_t *body, const char *role, const char *content, size_t size, lks_error *err);
json_t *lks_json_from_ids(const uint32_t *ids, size_t count);
/* The caller frees *ids. Anything but an array gives none. */
bool lks_json_to_ids(const json_t *array, uint32_t **ids, size_t *count, lks_error *err);

/* 0 and "" where the key is missing or has another type. */
uint64_t lks_json_count(const json_t *object, const char *key);
const char *lks_json_text(const json_t *object, const char *key);

/* If reply is one of the daemon's errors, copies it to err and returns true. */
bool lks_json_take_error(const json_t *reply, lks_error *err);

#endif
