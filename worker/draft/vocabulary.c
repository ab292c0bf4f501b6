#include "worker/draft/vocabulary.h"

#include <string.h>
#include <sys/param.h>

#include "worker/format/identity.h"
#include "worker/format/text.h"

/* Zero is an id without a token. */
typedef struct {
    uint64_t text_hash;
    bool is_ordinary; /* Models of one series rename and add special tokens, and still draft well. */
} token;

/* `tokens` holds a token for each id. */
static void define(lks_buffer *tokens, uint64_t id, const char *text, size_t size, bool is_ordinary) {
    if (!text || id >= LKS_MAX_VOCAB)
        return;
    while (LKS_N_ITEMS(*tokens, token) <= id)
        if (!lks_buffer_append(tokens, &(token){0}, sizeof(token)))
            return;
    LKS_ITEMS(*tokens, token)[id] = (token){lks_hash_bytes(text, size, 0).low, is_ordinary};
}

static void list_gguf(const lks_vocabulary *vocabulary, lks_buffer *tokens) {
    uint32_t n_types = LKS_N_ITEMS(vocabulary->token_types, int32_t);
    for (uint32_t id = 0; id < lks_string_list_count(&vocabulary->tokens); id++) {
        size_t size;
        const char *text = lks_string_list_get(&vocabulary->tokens, id, &size);
        int32_t type = id < n_types ? LKS_ITEMS(vocabulary->token_types, int32_t)[id] : LKS_TOKEN_NORMAL;
        define(tokens, id, text, size, type == LKS_TOKEN_NORMAL || type == LKS_TOKEN_BYTE);
    }
}

/* A vocab maps texts to ids, or for Unigram lists [text, score] in the order of the ids. */
static void list_json(json_t *tokenizer, lks_buffer *tokens) {
    json_t *vocab = json_object_get(json_object_get(tokenizer, "model"), "vocab");
    const json_t *added = json_object_get(tokenizer, "added_tokens");
    uint64_t id;
    for (void *at = json_object_iter(vocab); at; at = json_object_iter_next(vocab, at))
        if (lks_json_whole(json_object_iter_value(at), &id))
            define(tokens, id, json_object_iter_key(at), strlen(json_object_iter_key(at)), true);
    for (size_t i = 0; i < json_array_size(vocab); i++) {
        const json_t *text = json_array_get(json_array_get(vocab, i), 0);
        define(tokens, i, json_string_value(text), json_string_length(text), true);
    }
    for (size_t i = 0; i < json_array_size(added); i++) {
        const json_t *text = json_object_get(json_array_get(added, i), "content");
        if (lks_json_whole(json_object_get(json_array_get(added, i), "id"), &id))
            define(tokens, id, json_string_value(text), json_string_length(text), false);
    }
}

static bool list_tokens(const lks_source *source, const lks_vocabulary *vocabulary, lks_buffer *tokens,
                        lks_error *err) {
    if (vocabulary->kind == LKS_VOCABULARY_GGUF) {
        list_gguf(vocabulary, tokens);
    } else {
        lks_file_path path;
        json_t *tokenizer =
            lks_json_parse_object(lks_file_join(&path, source->path.text, "tokenizer.json"),
                                  vocabulary->tokenizer_json.data, vocabulary->tokenizer_json.size, err);
        if (!tokenizer)
            return false;
        list_json(tokenizer, tokens);
        json_decref(tokenizer);
    }
    return !tokens->failed || lks_fail(err, LKS_ENOMEM, "no memory for the tokens of %s", source->path.text);
}

static token token_at(const lks_buffer *tokens, uint32_t id) {
    return id < LKS_N_ITEMS(*tokens, token) ? LKS_ITEMS(*tokens, token)[id] : (token){0};
}

static bool compare_tokenizers(const lks_source *target, const lks_vocabulary *theirs,
                               const lks_source *drafter, const lks_vocabulary *own, lks_error *err) {
    const lks_buffer *file = &own->tokenizer_json;
    if (file->size && file->size == theirs->tokenizer_json.size &&
        memcmp(file->data, theirs->tokenizer_json.data, file->size) == 0)
        return true;
    lks_buffer left = {0}, right = {0};
    bool ok = list_tokens(target, theirs, &left, err) && list_tokens(drafter, own, &right, err);
    for (uint32_t id = 0; ok && id < MAX(LKS_N_ITEMS(left, token), LKS_N_ITEMS(right, token)); id++) {
        token a = token_at(&left, id), b = token_at(&right, id);
        if ((a.is_ordinary || b.is_ordinary) && a.text_hash != b.text_hash)
            ok = lks_fail(err, LKS_EINVAL, "%s has another vocabulary than %s: token %u differs",
                          drafter->path.text, target->name, id);
    }
    lks_buffer_free(&left);
    lks_buffer_free(&right);
    return ok;
}

bool lks_check_same_vocabulary(const lks_model *target, const lks_source *drafter, uint32_t width,
                               lks_error *err) {
    const lks_model_info *info = lks_model_describe(target);
    lks_vocabulary own, theirs = {0};
    bool ok = lks_source_read_vocabulary(drafter, info->vocab, &own, err) &&
              (own.kind == LKS_VOCABULARY_NONE || lks_model_read_vocabulary(target, &theirs, err));
    width = width ? width : lks_string_list_count(&own.tokens);
    if (ok && theirs.kind != LKS_VOCABULARY_NONE)
        ok = compare_tokenizers(lks_model_files(target), &theirs, drafter, &own, err);
    else if (ok && width != 0 && width != info->vocab)
        ok = lks_fail(err, LKS_EINVAL, "%s has a vocabulary of %u tokens, but %s has %u", drafter->path.text,
                      width, info->name, info->vocab);
    lks_vocabulary_free(&own);
    lks_vocabulary_free(&theirs);
    return ok;
}
