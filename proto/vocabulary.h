/* proto/vocabulary.h: what a model's files say about text. A worker reads it and the daemon, which opens
 * no model file, interprets it. A zeroed value is "no tokenizer"; every pointer is owned and from malloc. */
#ifndef LKS_PROTO_VOCABULARY_H
#define LKS_PROTO_VOCABULARY_H

#include <stdbool.h>
#include <stdint.h>

#include "proto/buffer.h"

typedef enum {
    LKS_VOCABULARY_NONE, /* the model takes and gives ids only */
    LKS_VOCABULARY_JSON, /* a Hugging Face folder with tokenizer.json */
    LKS_VOCABULARY_GGUF,
} lks_vocabulary_kind;

/* The values of tokenizer.ggml.token_type. */
typedef enum {
    LKS_TOKEN_NORMAL = 1,
    LKS_TOKEN_UNKNOWN = 2,
    LKS_TOKEN_CONTROL = 3,
    LKS_TOKEN_USER_DEFINED = 4,
    LKS_TOKEN_UNUSED = 5,
    LKS_TOKEN_BYTE = 6,
} lks_token_type;

/* Settings that a file may leave out. A flag's value is 0 or 1. */
typedef struct {
    bool present;
    int64_t value;
} lks_optional_int;

typedef struct {
    bool present;
    double value;
} lks_optional_real;

/* Byte strings laid end to end, so a list travels as two blobs. Strings may hold NUL and are not ended
 * by one. A list from a message must pass lks_string_list_valid before it is read. */
typedef struct {
    lks_buffer bytes;
    lks_buffer ends; /* uint32_t each: the offset in `bytes` just past string i */
} lks_string_list;

/* Returns false when memory runs out or the list would pass 4 GiB. */
bool lks_string_list_add(lks_string_list *list, const void *bytes, size_t size);
uint32_t lks_string_list_count(const lks_string_list *list);
const char *lks_string_list_get(const lks_string_list *list, uint32_t index, size_t *size);
bool lks_string_list_valid(const lks_string_list *list);
void lks_string_list_free(lks_string_list *list);

/* From generation_config.json, or a GGUF's general.sampling.* keys. */
typedef struct {
    lks_optional_int do_sample, top_k;
    lks_optional_real temperature, top_p, min_p, repetition_penalty;
} lks_sampling_defaults;

/* A buffer of size 0 means that the file or key is absent. Arrays are in the host's byte order. */
typedef struct {
    lks_vocabulary_kind kind;

    /* LKS_VOCABULARY_JSON: each file's bytes, unparsed. */
    lks_buffer tokenizer_json, tokenizer_config_json, special_tokens_map_json;

    /* LKS_VOCABULARY_GGUF: the tokenizer.ggml.* keys, as they are stored. */
    lks_buffer model, pre;
    lks_string_list tokens, merges;
    lks_buffer token_types; /* int32_t each, an lks_token_type */
    lks_buffer scores;      /* float each */
    lks_optional_int bos_id, eos_id, eot_id, eom_id, unk_id;
    lks_optional_int add_bos, add_eos, add_space_prefix;

    /* Every kind. The worker finds the templates, in tokenizer_config.json too. */
    lks_buffer chat_template, tool_use_template;
    lks_buffer stop_ids; /* int32_t each: eos_token_id of config.json and generation_config.json */
    lks_sampling_defaults sampling;
} lks_vocabulary;

/* Leaves a zeroed value. */
void lks_vocabulary_free(lks_vocabulary *vocabulary);

#endif
