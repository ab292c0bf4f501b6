/* daemon/text/tokenizer/json.h: what the readers of tokenizer.json share. */
#ifndef LKS_DAEMON_TEXT_TOKENIZER_JSON_H
#define LKS_DAEMON_TEXT_TOKENIZER_JSON_H

#include <jansson.h>

#include "daemon/text/tokenizer/parts.h"

/* The members model.vocab and model.merges are nearly all of the file. As jansson values they would be most
 * of the time and memory that loading takes, so they are read in place. */
typedef struct {
    lks_slice file;
    lks_slice vocab, merges; /* within the file; of size 0 if absent */
} lks_json_bulk;

/* Finds the two members, and appends the file to `rest` with null in their place. */
bool lks_json_bulk_find(lks_json_bulk *bulk, lks_slice file, lks_buffer *rest, lks_error *err);
bool lks_json_bulk_load(const lks_json_bulk *bulk, lks_tokenizer *tokenizer, lks_error *err);

/* Reads the normalizer, pre_tokenizer and decoder. */
bool lks_json_load_pipeline(lks_tokenizer *tokenizer, const json_t *root, lks_error *err);
/* Reads the post_processor. *decides is set if it says what goes around a text. */
bool lks_json_load_post_processor(lks_tokenizer *tokenizer, const json_t *root, bool *decides,
                                  lks_error *err);

/* Empty for anything but a string. */
static inline lks_slice lks_json_text(const json_t *value) {
    return json_is_string(value) ? (lks_slice){json_string_value(value), json_string_length(value)}
                                 : lks_slice_of("");
}

static inline lks_slice lks_json_member_text(const json_t *object, const char *key) {
    return lks_json_text(json_object_get(object, key));
}

static inline bool lks_json_member_flag(const json_t *object, const char *key, bool otherwise) {
    const json_t *value = json_object_get(object, key);
    return json_is_boolean(value) ? json_is_true(value) : otherwise;
}

/* -1 for anything but a number that could be an id. */
static inline int32_t lks_json_id(const json_t *value) {
    double number = json_is_number(value) ? json_number_value(value) : -1;
    return number >= 0 && number <= INT32_MAX ? (int32_t)number : -1;
}

#endif
