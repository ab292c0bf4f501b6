/* A tokenizer from tokenizer.json, with the roles that the two files beside it give to tokens. */
#include <stdlib.h>

#include "daemon/text/tokenizer/json.h"

static lks_slice without_bom(const lks_buffer *file) {
    lks_slice text = lks_slice_of_buffer(file), bom = lks_slice_of("\xEF\xBB\xBF");
    return lks_slice_starts(text, bom) ? lks_slice_part(text, bom.size, text.size) : text;
}

static bool parse_object(lks_slice text, json_t **out, lks_error *err) {
    json_error_t error;
    /* A model_max_length of 10^30, written out as an integer, is common. */
    *out = json_loadb(text.data, text.size, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &error);
    if (!*out)
        return lks_fail(err, LKS_EFORMAT, "not valid JSON: %s", error.text);
    return json_is_object(*out) || lks_fail(err, LKS_EFORMAT, "not a JSON object");
}

static bool blame(const char *file, lks_error *err) {
    return err && lks_fail(err, err->code, "%s: %s", file, err->text);
}

static bool parse_optional(const lks_buffer *file, const char *name, json_t **out, lks_error *err) {
    return file->size == 0 || parse_object(without_bom(file), out, err) || blame(name, err);
}

static bool load_model(lks_tokenizer *tokenizer, const json_t *model, const lks_json_bulk *bulk,
                       lks_error *err) {
    lks_slice type = lks_json_member_text(model, "type");
    if (!model)
        return lks_fail(err, LKS_EFORMAT, "the member \"model\" is missing");
    if (type.size > 0 && !lks_slice_is(type, "BPE"))
        return lks_fail(err, LKS_EUNSUPPORTED, "the model \"%.*s\" is not supported, only BPE",
                        LKS_QUOTED(type));
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < LKS_COUNT(affixes); i++)
        if (lks_json_member_text(model, affixes[i]).size > 0)
            return lks_fail(err, LKS_EUNSUPPORTED, "model.%s is not supported", affixes[i]);
    if (json_number_value(json_object_get(model, "dropout")) != 0)
        return lks_fail(err, LKS_EUNSUPPORTED, "model.dropout is not supported: it makes ids random");
    if (!lks_json_bulk_load(bulk, tokenizer, err))
        return false;
    lks_bpe *bpe = &tokenizer->bpe;
    bpe->byte_fallback = lks_json_member_flag(model, "byte_fallback", false);
    bpe->fuse_unknown = lks_json_member_flag(model, "fuse_unk", false);
    bpe->ignore_merges = lks_json_member_flag(model, "ignore_merges", false);
    lks_slice unknown = lks_json_member_text(model, "unk_token");
    if (unknown.size > 0)
        bpe->unknown = lks_table_find(&tokenizer->table, unknown);
    return true;
}

static uint32_t added_traits(const json_t *token) {
    bool special = lks_json_member_flag(token, "special", false);
    return LKS_TRAIT_ADDED | (special ? LKS_TRAIT_SPECIAL : 0) |
           (lks_json_member_flag(token, "lstrip", false) ? LKS_TRAIT_STRIP_LEFT : 0) |
           (lks_json_member_flag(token, "rstrip", false) ? LKS_TRAIT_STRIP_RIGHT : 0) |
           (lks_json_member_flag(token, "single_word", false) ? LKS_TRAIT_SINGLE_WORD : 0) |
           (lks_json_member_flag(token, "normalized", !special) ? LKS_TRAIT_NORMALIZED : 0);
}

/* A spelling that the table already has keeps its id, and its first description as an added token. */
static bool add_token(lks_token_table *table, int64_t id, const json_t *token, lks_error *err) {
    lks_slice spelling = lks_json_member_text(token, "content");
    if (spelling.size == 0)
        return true;
    int32_t known = lks_table_find(table, spelling);
    if (known == LKS_NO_ID)
        return lks_table_put(table, id, spelling, added_traits(token), err);
    if (!(table->entries[known].traits & LKS_TRAIT_ADDED))
        table->entries[known].traits |= added_traits(token);
    return true;
}

static bool load_added_tokens(lks_token_table *table, const json_t *tokens, lks_error *err) {
    for (size_t i = 0; i < json_array_size(tokens); i++) {
        const json_t *token = json_array_get(tokens, i);
        if (!add_token(table, lks_json_id(json_object_get(token, "id")), token, err))
            return false;
    }
    return true;
}

static bool load_tokenizer_file(lks_tokenizer *tokenizer, lks_slice file, bool *has_template,
                                lks_error *err) {
    if (file.size == 0)
        return lks_fail(err, LKS_EFORMAT, "the file is empty");
    if (lks_slice_starts(file, lks_slice_of("version https://git-lfs")))
        return lks_fail(err, LKS_EFORMAT,
                        "this is a Git LFS pointer, not the file itself; run `git lfs pull`");
    lks_json_bulk bulk;
    lks_buffer rest = {0};
    json_t *root = NULL;
    bool ok = lks_json_bulk_find(&bulk, file, &rest, err) &&
              parse_object(lks_slice_of_buffer(&rest), &root, err) &&
              load_model(tokenizer, json_object_get(root, "model"), &bulk, err) &&
              load_added_tokens(&tokenizer->table, json_object_get(root, "added_tokens"), err) &&
              lks_json_load_pipeline(tokenizer, root, err) &&
              lks_json_load_post_processor(tokenizer, root, has_template, err);
    json_decref(root);
    lks_buffer_free(&rest);
    return ok;
}

/* Some folders list a token only in tokenizer_config.json. Where the files disagree, tokenizer.json wins. */
static bool load_config_tokens(lks_token_table *table, const json_t *config, lks_error *err) {
    json_t *tokens = json_object_get(config, "added_tokens_decoder"), *token = NULL;
    const char *key = NULL;
    json_object_foreach(tokens, key, token) {
        char *end = NULL;
        int64_t id = strtoll(key, &end, 10);
        if (end == key || *end != '\0')
            return lks_fail(err, LKS_EFORMAT, "added_tokens_decoder has the key \"%.100s\", not an id", key);
        bool taken = lks_table_traits(table, id) &&
                     lks_table_find(table, lks_json_member_text(token, "content")) != id;
        if (!taken && !add_token(table, id, token, err))
            return false;
    }
    return true;
}

/* A token is named by a string, or by an object with its content. */
static int32_t named_token(const lks_tokenizer *tokenizer, const json_t *name) {
    lks_slice spelling = json_is_object(name) ? lks_json_member_text(name, "content") : lks_json_text(name);
    return spelling.size > 0 ? lks_table_find(&tokenizer->table, spelling) : LKS_NO_ID;
}

static void load_roles(lks_tokenizer *tokenizer, const json_t *file) {
    static const char *const role_keys[LKS_ROLE_COUNT] = {
        [LKS_ROLE_BOS] = "bos_token",
        [LKS_ROLE_EOS] = "eos_token",
        [LKS_ROLE_UNK] = "unk_token",
        [LKS_ROLE_PAD] = "pad_token",
    };
    static const char *const list_keys[] = {"additional_special_tokens", "extra_special_tokens"};
    for (int role = 0; role < LKS_ROLE_COUNT; role++) {
        int32_t id = named_token(tokenizer, json_object_get(file, role_keys[role]));
        if (tokenizer->roles[role] == LKS_NO_ID)
            tokenizer->roles[role] = id;
        lks_tokenizer_note_role(tokenizer, id);
    }
    for (size_t i = 0; i < LKS_COUNT(list_keys); i++) {
        const json_t *names = json_object_get(file, list_keys[i]);
        for (size_t j = 0; j < json_array_size(names); j++)
            lks_tokenizer_make_special(tokenizer, named_token(tokenizer, json_array_get(names, j)));
    }
}

bool lks_tokenizer_load_json(lks_tokenizer *tokenizer, const lks_vocabulary *vocabulary, lks_error *err) {
    bool has_template = false;
    if (!load_tokenizer_file(tokenizer, without_bom(&vocabulary->tokenizer_json), &has_template, err))
        return blame("tokenizer.json", err);
    json_t *config = NULL, *map = NULL;
    bool ok = parse_optional(&vocabulary->tokenizer_config_json, "tokenizer_config.json", &config, err) &&
              parse_optional(&vocabulary->special_tokens_map_json, "special_tokens_map.json", &map, err) &&
              (load_config_tokens(&tokenizer->table, config, err) || blame("tokenizer_config.json", err));
    if (ok) {
        /* As in transformers, the map comes first only in folders older than added_tokens_decoder. */
        bool modern = json_object_get(config, "added_tokens_decoder") != NULL;
        load_roles(tokenizer, modern ? config : map);
        load_roles(tokenizer, modern ? map : config);
        if (!has_template && lks_json_member_flag(config, "add_bos_token", false))
            lks_id_list_add(&tokenizer->before, tokenizer->roles[LKS_ROLE_BOS]);
        if (!has_template && lks_json_member_flag(config, "add_eos_token", false))
            lks_id_list_add(&tokenizer->after, tokenizer->roles[LKS_ROLE_EOS]);
    }
    json_decref(config);
    json_decref(map);
    return ok;
}
