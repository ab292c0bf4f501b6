/* Opening a tokenizer: what follows from a vocabulary, whichever kind of file it came from. */
#include <ctype.h>
#include <stdlib.h>

#include "daemon/text/tokenizer/parts.h"

/* Many files name only the base model's EOS. These count if they are control tokens. */
static const char *const ends_of_turn[] = {
    "</s>",       "<|endoftext|>", "<|end_of_text|>", "<|im_end|>",
    "<|eot_id|>", "<|eom_id|>",    "<|end|>",         "<｜end▁of▁sentence｜>",
};

void lks_id_list_add(lks_buffer *list, int32_t id) {
    if (id >= 0)
        lks_buffer_append(list, &id, sizeof id);
}

/* Whether a spelling looks like <think>, <|im_end|> or [/INST]. */
static bool spelled_as_tag(lks_slice spelling) {
    if (spelling.size < 3)
        return false;
    char open = spelling.data[0], close = spelling.data[spelling.size - 1];
    if (!(open == '<' && close == '>') && !(open == '[' && close == ']'))
        return false;
    for (size_t i = 1; i + 1 < spelling.size; i++)
        if (isalpha((unsigned char)spelling.data[i]) || (unsigned char)spelling.data[i] >= 0x80)
            return true;
    return false;
}

/* DeepSeek has tokens that are only part of a tag, such as ｜DSML｜ and </dsml: */
static bool spelled_as_part_of_tag(lks_slice spelling) {
    lks_slice bar = lks_slice_of("｜");
    return (spelling.size > 2 * bar.size && lks_slice_ends(spelling, bar)) ||
           (spelling.size > 2 && spelling.data[0] == '<' && spelling.data[spelling.size - 1] == ':' &&
            isalpha((unsigned char)spelling.data[spelling.size - 2]));
}

void lks_tokenizer_make_special(lks_tokenizer *tokenizer, int32_t id) {
    if (lks_table_traits(&tokenizer->table, id))
        tokenizer->table.entries[id].traits |= LKS_TRAIT_ADDED | LKS_TRAIT_CONTROL | LKS_TRAIT_SPECIAL;
}

void lks_tokenizer_note_role(lks_tokenizer *tokenizer, int32_t id) {
    const lks_token_table *table = &tokenizer->table;
    if (lks_table_traits(table, id) & LKS_TRAIT_ADDED || spelled_as_tag(lks_table_spelling(table, id)))
        lks_tokenizer_make_special(tokenizer, id);
}

static void mark_control_tokens(lks_tokenizer *tokenizer) {
    for (uint32_t id = 0; id < tokenizer->table.count; id++) {
        uint32_t *traits = &tokenizer->table.entries[id].traits;
        if (!(*traits & LKS_TRAIT_ADDED))
            continue;
        lks_slice spelling = lks_table_spelling(&tokenizer->table, id);
        /* Some trainers list the fallback bytes among the special tokens, but they are text. */
        if (tokenizer->bpe.byte_fallback && lks_bpe_fallback_byte(spelling) >= 0)
            *traits &= ~(uint32_t)(LKS_TRAIT_CONTROL | LKS_TRAIT_SPECIAL);
        else if (*traits & LKS_TRAIT_SPECIAL || spelled_as_tag(spelling) || spelled_as_part_of_tag(spelling))
            *traits |= LKS_TRAIT_CONTROL;
    }
}

static int ascending(const void *left, const void *right) {
    int32_t a = *(const int32_t *)left, b = *(const int32_t *)right;
    return (a > b) - (a < b);
}

static void collect_stop_ids(lks_tokenizer *tokenizer, const lks_buffer *from_config) {
    lks_buffer *list = &tokenizer->stop_ids;
    const int32_t *configured = (const void *)from_config->data;
    for (size_t i = 0; i < from_config->size / sizeof *configured; i++)
        lks_id_list_add(list, configured[i]);
    lks_id_list_add(list, tokenizer->roles[LKS_ROLE_EOS]);
    for (size_t i = 0; i < LKS_COUNT(ends_of_turn); i++) {
        int32_t id = lks_tokenizer_find(tokenizer, ends_of_turn[i]);
        if (lks_tokenizer_is_control(tokenizer, id))
            lks_id_list_add(list, id);
    }
    int32_t *ids = (void *)list->data;
    size_t n_ids = list->size / sizeof *ids, n_kept = 0;
    if (n_ids > 0)
        qsort(ids, n_ids, sizeof *ids, ascending);
    for (size_t i = 0; i < n_ids; i++) {
        if (n_kept == 0 || ids[n_kept - 1] != ids[i])
            ids[n_kept++] = ids[i];
        if (lks_tokenizer_is_control(tokenizer, ids[i])) /* a stop id may also be a newline */
            lks_tokenizer_make_special(tokenizer, ids[i]);
    }
    lks_buffer_truncate(list, n_kept * sizeof *ids);
}

static bool index_added_tokens(lks_tokenizer *tokenizer, lks_error *err) {
    const lks_token_table *table = &tokenizer->table;
    lks_marked_buffer scratch[2] = {0};
    size_t room = lks_room_for_steps(table->spellings.size);
    lks_matcher *matcher = lks_matcher_open();
    bool ok = matcher || lks_tokenizer_no_memory(err);
    for (int32_t id = 0; ok && id < (int32_t)table->count; id++) {
        uint32_t traits = lks_table_traits(table, id);
        lks_marked pattern = {lks_table_spelling(table, id), NULL};
        /* What is not UTF-8 could match only part of a character. */
        if (!(traits & LKS_TRAIT_ADDED) || lks_valid_prefix(pattern.text) < pattern.text.size)
            continue;
        bool normalized = traits & LKS_TRAIT_NORMALIZED;
        lks_added_set *set = normalized ? &tokenizer->added_normalized : &tokenizer->added_raw;
        ok = (!normalized ||
              lks_steps_rewrite(&tokenizer->normalizer, matcher, &pattern, scratch, &room, err)) &&
             (lks_added_put(set, table, id, pattern.text) || lks_tokenizer_no_memory(err));
    }
    lks_matcher_close(matcher);
    lks_marked_buffer_free(&scratch[0]);
    lks_marked_buffer_free(&scratch[1]);
    return ok;
}

static bool finish(lks_tokenizer *tokenizer, const lks_vocabulary *vocabulary, lks_error *err) {
    mark_control_tokens(tokenizer);
    collect_stop_ids(tokenizer, &vocabulary->stop_ids);
    if (tokenizer->before.failed || tokenizer->after.failed || tokenizer->stop_ids.failed ||
        tokenizer->decoding.space_marker.failed)
        return lks_tokenizer_no_memory(err);
    /* An odd character must not start or end a turn, as it would where one token plays all the roles. */
    int32_t *unknown = &tokenizer->bpe.unknown;
    if (*unknown == tokenizer->roles[LKS_ROLE_BOS] || lks_tokenizer_is_stop(tokenizer, *unknown))
        *unknown = LKS_NO_ID;
    return lks_bpe_finish(&tokenizer->bpe, &tokenizer->table, err) && index_added_tokens(tokenizer, err) &&
           lks_tokenizer_prepare_decoding(tokenizer, err);
}

bool lks_tokenizer_open(lks_tokenizer **out, const lks_vocabulary *vocabulary, lks_error *err) {
    *out = NULL;
    if (vocabulary->kind != LKS_VOCABULARY_JSON && vocabulary->kind != LKS_VOCABULARY_GGUF)
        return lks_fail(err, LKS_EINVAL, "the model has no tokenizer, so it takes token ids, not text");
    lks_tokenizer *tokenizer = calloc(1, sizeof *tokenizer);
    if (!tokenizer)
        return lks_tokenizer_no_memory(err);
    tokenizer->bpe.unknown = LKS_NO_ID;
    for (int role = 0; role < LKS_ROLE_COUNT; role++)
        tokenizer->roles[role] = LKS_NO_ID;
    bool loaded = vocabulary->kind == LKS_VOCABULARY_JSON
                      ? lks_tokenizer_load_json(tokenizer, vocabulary, err)
                      : lks_tokenizer_load_gguf(tokenizer, vocabulary, err);
    if (!loaded || !finish(tokenizer, vocabulary, err)) {
        lks_tokenizer_close(tokenizer);
        return false;
    }
    *out = tokenizer;
    return true;
}

void lks_tokenizer_close(lks_tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    lks_table_free(&tokenizer->table);
    lks_steps_free(&tokenizer->normalizer);
    lks_steps_free(&tokenizer->pre_tokenizer);
    lks_bpe_free(&tokenizer->bpe);
    lks_buffer_free(&tokenizer->decoding.space_marker);
    lks_buffer_free(&tokenizer->before);
    lks_buffer_free(&tokenizer->after);
    lks_buffer_free(&tokenizer->stop_ids);
    lks_added_free(&tokenizer->added_raw);
    lks_added_free(&tokenizer->added_normalized);
    lks_string_list_free(&tokenizer->bytes);
    free(tokenizer);
}

uint32_t lks_tokenizer_size(const lks_tokenizer *tokenizer) {
    return tokenizer->table.count;
}

bool lks_tokenizer_is_control(const lks_tokenizer *tokenizer, int32_t id) {
    return lks_table_traits(&tokenizer->table, id) & LKS_TRAIT_CONTROL;
}

bool lks_tokenizer_is_special(const lks_tokenizer *tokenizer, int32_t id) {
    return lks_table_traits(&tokenizer->table, id) & LKS_TRAIT_SPECIAL;
}

int32_t lks_tokenizer_find(const lks_tokenizer *tokenizer, const char *spelling) {
    return lks_table_find(&tokenizer->table, lks_slice_of(spelling));
}

int32_t lks_tokenizer_role_id(const lks_tokenizer *tokenizer, lks_token_role role) {
    return tokenizer->roles[role];
}

const char *lks_tokenizer_role_text(const lks_tokenizer *tokenizer, lks_token_role role) {
    return lks_table_spelling(&tokenizer->table, tokenizer->roles[role]).data;
}

const int32_t *lks_tokenizer_stop_ids(const lks_tokenizer *tokenizer, size_t *n_ids) {
    *n_ids = tokenizer->stop_ids.size / sizeof(int32_t);
    return (const void *)tokenizer->stop_ids.data;
}

bool lks_tokenizer_is_stop(const lks_tokenizer *tokenizer, int32_t id) {
    size_t n_ids = 0;
    const int32_t *ids = lks_tokenizer_stop_ids(tokenizer, &n_ids);
    return n_ids > 0 && bsearch(&id, ids, n_ids, sizeof id, ascending);
}
