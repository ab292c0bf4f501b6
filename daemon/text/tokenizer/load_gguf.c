/* A tokenizer from a GGUF's tokenizer.ggml.* keys. */
#include <ctype.h>
#include <inttypes.h>

#include "daemon/text/tokenizer/parts.h"

#define BEFORE_LETTERS "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?"
#define WORDS BEFORE_LETTERS "\\p{L}+"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define CASED_WORDS "[^\\r\\n\\p{L}\\p{N}]?" UPPER "*" LOWER "+|[^\\r\\n\\p{L}\\p{N}]?" UPPER "+" LOWER "*"
#define SIGNS " ?[^\\s\\p{L}\\p{N}]+"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define IDEOGRAPHS_AND_KANA "[\\x{4e00}-\\x{9fa5}\\x{3040}-\\x{30ff}]+"
#define MARKED_WORDS "[!-/:-@\\[-`{-~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"

/* A GGUF only names its pre-tokenizer. These are the pipelines of those models' own tokenizer.json. */
typedef struct {
    const char *names[4];
    const char *splits[3]; /* each cuts the pieces of the one before; none for GPT-2's */
    bool nfc, digits_first, ignore_merges, add_bos;
} pipeline;

static const pipeline pipelines[] = {
    /* The converter says smaug-bpe for a Llama 3 whose tokenizer.json forgets BOS, as 3.1's first did. */
    {.names = {"llama-bpe", "llama3", "llama-v3", "smaug-bpe"},
     .splits = {WORDS "|\\p{N}{1,3}|" SIGNS "[\\r\\n]*|" SPACES},
     .ignore_merges = true,
     .add_bos = true},
    {.names = {"qwen2", "deepseek-r1-qwen"},
     .splits = {WORDS "|\\p{N}|" SIGNS "[\\r\\n]*|" SPACES},
     .nfc = true},
    {.names = {"qwen35"},
     .splits = {BEFORE_LETTERS "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" SPACES},
     .nfc = true},
    {.names = {"tekken"},
     .splits = {CASED_WORDS "|\\p{N}|" SIGNS "[\\r\\n/]*|" SPACES},
     .ignore_merges = true,
     .add_bos = true},
    {.names = {"joyai-llm", "deepseek-v3"},
     .splits = {"\\p{N}{1,3}", IDEOGRAPHS_AND_KANA, MARKED_WORDS "| ?[\\p{P}\\p{S}]+[\\r\\n]*|" SPACES}},
    {.names = {"smollm"}, .digits_first = true},
    {.names = {"gpt-2"}},
};

static const pipeline *find_pipeline(lks_slice name) {
    for (size_t i = 0; i < LKS_COUNT(pipelines); i++)
        for (size_t j = 0; j < LKS_COUNT(pipelines[i].names) && pipelines[i].names[j]; j++)
            if (lks_slice_is(name, pipelines[i].names[j]))
                return &pipelines[i];
    return NULL;
}

static bool flag_or(lks_optional_int flag, bool otherwise) {
    return flag.present ? flag.value != 0 : otherwise;
}

static lks_slice string_at(const lks_string_list *list, uint32_t index) {
    lks_slice string = {0};
    string.data = lks_string_list_get(list, index, &string.size);
    return string;
}

static uint32_t traits_of(int32_t type, lks_slice spelling) {
    switch (type) {
    case LKS_TOKEN_CONTROL:
    case LKS_TOKEN_UNKNOWN:
        return LKS_TRAIT_ADDED | LKS_TRAIT_SPECIAL;
    case LKS_TOKEN_USER_DEFINED:
        return LKS_TRAIT_ADDED;
    case LKS_TOKEN_UNUSED:
        return 0;
    default:
        /* Older converters gave <|im_start|> and its like the normal type. */
        if (lks_slice_starts(spelling, lks_slice_of("<|")) && lks_slice_ends(spelling, lks_slice_of("|>")) &&
            isalpha((unsigned char)spelling.data[2]))
            return LKS_TRAIT_ADDED | LKS_TRAIT_SPECIAL;
        return LKS_TRAIT_LEARNED;
    }
}

static bool check_length(const lks_buffer *array, const char *key, uint32_t n_tokens, lks_error *err) {
    if (array->size == 0 || array->size == (size_t)n_tokens * 4)
        return true;
    return lks_fail(err, LKS_EFORMAT, "tokenizer.ggml.%s has %zu entries for %u tokens", key, array->size / 4,
                    n_tokens);
}

static bool load_tokens(lks_token_table *table, const lks_vocabulary *vocabulary, lks_error *err) {
    if (!lks_string_list_valid(&vocabulary->tokens) || !lks_string_list_valid(&vocabulary->merges))
        return lks_fail(err, LKS_EFORMAT, "the list of tokens or merges is damaged");
    uint32_t n_tokens = lks_string_list_count(&vocabulary->tokens);
    if (n_tokens == 0)
        return lks_fail(err, LKS_EFORMAT, "tokenizer.ggml.tokens is missing or empty");
    if (!check_length(&vocabulary->token_types, "token_type", n_tokens, err) ||
        !check_length(&vocabulary->scores, "scores", n_tokens, err))
        return false;
    const int32_t *types = (const void *)vocabulary->token_types.data;
    for (uint32_t id = 0; id < n_tokens; id++) {
        lks_slice spelling = string_at(&vocabulary->tokens, id);
        int32_t type = vocabulary->token_types.size > 0 ? types[id] : LKS_TOKEN_NORMAL;
        if (type < 0 || type > LKS_TOKEN_BYTE)
            return lks_fail(err, LKS_EUNSUPPORTED, "token %u has the unknown tokenizer.ggml.token_type %d",
                            id, type);
        if (!lks_table_put(table, id, spelling, traits_of(type, spelling), err))
            return false;
    }
    return true;
}

/* `usual` is the spelling to look for if the key is absent, or NULL. */
static bool load_role(lks_tokenizer *tokenizer, lks_optional_int stored, const char *name, const char *usual,
                      int32_t *id, lks_error *err) {
    bool is_none = stored.value == -1 || stored.value == UINT32_MAX;
    if (!stored.present || is_none)
        *id = usual ? lks_tokenizer_find(tokenizer, usual) : LKS_NO_ID;
    else if (stored.value >= 0 && stored.value < tokenizer->table.count)
        *id = (int32_t)stored.value;
    else
        return lks_fail(err, LKS_EFORMAT,
                        "tokenizer.ggml.%s_token_id is %" PRId64 ", but there are %u tokens", name,
                        stored.value, tokenizer->table.count);
    lks_tokenizer_note_role(tokenizer, *id);
    return true;
}

static bool load_roles(lks_tokenizer *tokenizer, const lks_vocabulary *vocabulary, bool sentencepiece,
                       bool usually_bos, lks_error *err) {
    int32_t *roles = tokenizer->roles, eot = LKS_NO_ID, eom = LKS_NO_ID;
    if (!load_role(tokenizer, vocabulary->bos_id, "bos", sentencepiece ? "<s>" : NULL, &roles[LKS_ROLE_BOS],
                   err) ||
        !load_role(tokenizer, vocabulary->eos_id, "eos", sentencepiece ? "</s>" : NULL, &roles[LKS_ROLE_EOS],
                   err) ||
        !load_role(tokenizer, vocabulary->unk_id, "unknown", sentencepiece ? "<unk>" : NULL,
                   &roles[LKS_ROLE_UNK], err) ||
        !load_role(tokenizer, vocabulary->eot_id, "eot", NULL, &eot, err) ||
        !load_role(tokenizer, vocabulary->eom_id, "eom", NULL, &eom, err))
        return false;
    lks_id_list_add(&tokenizer->stop_ids, eot);
    lks_id_list_add(&tokenizer->stop_ids, eom);
    if (flag_or(vocabulary->add_bos, usually_bos))
        lks_id_list_add(&tokenizer->before, roles[LKS_ROLE_BOS]);
    if (flag_or(vocabulary->add_eos, false))
        lks_id_list_add(&tokenizer->after, roles[LKS_ROLE_EOS]);
    return true;
}

static bool add_splits(lks_steps *steps, const pipeline *known, lks_error *err) {
    for (size_t i = 0; i < LKS_COUNT(known->splits) && known->splits[i]; i++)
        if (!lks_steps_split(steps, lks_slice_of(known->splits[i]), true, LKS_SPLIT_ISOLATED, false, err))
            return false;
    return true;
}

static bool load_byte_level(lks_tokenizer *tokenizer, const lks_vocabulary *vocabulary, lks_error *err) {
    lks_slice name = lks_slice_of_buffer(&vocabulary->pre);
    const pipeline *known = find_pipeline(name);
    if (name.size == 0)
        return lks_fail(
            err, LKS_EUNSUPPORTED,
            "tokenizer.ggml.pre is missing, so the pre-tokenizer is unknown; convert the model again");
    if (!known)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "the pre-tokenizer \"%.*s\" (tokenizer.ggml.pre) is not supported", LKS_QUOTED(name));
    for (uint32_t i = 0; i < lks_string_list_count(&vocabulary->merges); i++)
        if (!lks_bpe_add_merge_line(&tokenizer->bpe, &tokenizer->table, string_at(&vocabulary->merges, i),
                                    err))
            return false;
    /* Only a vocabulary of single bytes needs none. */
    for (uint32_t id = 0, n_learned = 0; tokenizer->bpe.pending.size == 0 && id < tokenizer->table.count;
         id++)
        if (lks_table_traits(&tokenizer->table, id) == LKS_TRAIT_LEARNED && ++n_learned > 256)
            return lks_fail(err, LKS_EFORMAT, "tokenizer.ggml.merges is missing or empty");
    tokenizer->bpe.ignore_merges = known->ignore_merges;
    tokenizer->decoding.byte_level = true;
    lks_steps *steps = &tokenizer->pre_tokenizer;
    return (!known->nfc || lks_steps_normal_form(&tokenizer->normalizer, false, true, err)) &&
           (!known->digits_first || lks_steps_digits(steps, true, err)) && add_splits(steps, known, err) &&
           lks_steps_byte_level(steps, false, !known->splits[0], err) &&
           load_roles(tokenizer, vocabulary, false, known->add_bos, err);
}

/* A higher score gives a lower rank, and equal scores equal ranks. */
static uint32_t rank_of_score(float score) {
    uint32_t bits = 0;
    if (score != 0) /* either zero */
        memcpy(&bits, &score, sizeof bits);
    uint32_t rank = bits >> 31 ? bits : INT32_MAX - bits;
    return rank < UINT32_MAX ? rank : rank - 1;
}

/* A file made without the SentencePiece model gives every piece one score. Its ids are then the order. */
static bool scores_differ(const lks_token_table *table, const lks_buffer *stored) {
    const float *scores = (const void *)stored->data, *seen = NULL;
    for (uint32_t id = 0; id < stored->size / sizeof *scores; id++) {
        if (lks_table_traits(table, id) != LKS_TRAIT_LEARNED ||
            lks_bpe_fallback_byte(lks_table_spelling(table, id)) >= 0)
            continue;
        if (seen && *seen != scores[id])
            return true;
        seen = &scores[id];
    }
    return false;
}

/* SentencePiece joins any two neighbours that spell a piece, so each cut of a piece is a merge. */
static bool derive_merges(lks_tokenizer *tokenizer, const lks_buffer *stored, lks_error *err) {
    const lks_token_table *table = &tokenizer->table;
    const float *scores = scores_differ(table, stored) ? (const void *)stored->data : NULL;
    for (int32_t id = 0; id < (int32_t)table->count; id++) {
        lks_slice piece = lks_table_spelling(table, id);
        if (lks_table_traits(table, id) != LKS_TRAIT_LEARNED || lks_bpe_fallback_byte(piece) >= 0)
            continue;
        if (piece.size > 4096) /* the work is quadratic in it */
            return lks_fail(err, LKS_EFORMAT, "token %d has %zu bytes, too many for a SentencePiece piece",
                            id, piece.size);
        lks_merge merge = {.result = id, .rank = scores ? rank_of_score(scores[id]) : (uint32_t)id};
        for (size_t cut = 1; cut < piece.size; cut++) {
            merge.left = lks_table_find(table, lks_slice_part(piece, 0, cut));
            merge.right =
                merge.left < 0 ? LKS_NO_ID : lks_table_find(table, lks_slice_part(piece, cut, piece.size));
            if (merge.right != LKS_NO_ID)
                lks_buffer_append(&tokenizer->bpe.pending, &merge, sizeof merge);
        }
    }
    return !tokenizer->bpe.pending.failed || lks_tokenizer_no_memory(err);
}

/* A GGUF cannot say that only the start of a text gets a space. Mistral's templates rely on that and write
 * the other spaces themselves: since v0.3, which made [INST] a token, and in the later one of v0.1 and v0.2.
 */
static bool template_writes_spaces(const lks_tokenizer *tokenizer, const lks_buffer *template) {
    return lks_table_traits(&tokenizer->table, lks_tokenizer_find(tokenizer, "[INST]")) & LKS_TRAIT_ADDED ||
           (template->size > 0 && strstr(template->data, "' [INST] '"));
}

static bool load_sentencepiece(lks_tokenizer *tokenizer, const lks_vocabulary *vocabulary, lks_error *err) {
    if (!load_roles(tokenizer, vocabulary, true, true, err) ||
        !derive_merges(tokenizer, &vocabulary->scores, err))
        return false;
    lks_slice marker = lks_slice_of(LKS_SPACE_MARKER);
    bool add_space = flag_or(vocabulary->add_space_prefix, true);
    tokenizer->bpe.byte_fallback = true;
    tokenizer->bpe.fuse_unknown = true;
    tokenizer->bpe.unknown = tokenizer->roles[LKS_ROLE_UNK];
    tokenizer->decoding = (lks_decoding){.byte_fallback = true, .strip_first_space = add_space};
    lks_buffer_append(&tokenizer->decoding.space_marker, marker.data, marker.size);
    if (add_space && template_writes_spaces(tokenizer, &vocabulary->chat_template))
        return lks_steps_replace(&tokenizer->pre_tokenizer, lks_slice_of(" "), false, marker, err) &&
               lks_steps_prepend(&tokenizer->pre_tokenizer, marker, true, true, err);
    return (!add_space || lks_steps_prepend(&tokenizer->normalizer, marker, false, false, err)) &&
           lks_steps_replace(&tokenizer->normalizer, lks_slice_of(" "), false, marker, err);
}

bool lks_tokenizer_load_gguf(lks_tokenizer *tokenizer, const lks_vocabulary *vocabulary, lks_error *err) {
    lks_slice model = lks_slice_of_buffer(&vocabulary->model);
    bool sentencepiece = lks_slice_is(model, "llama");
    if (!sentencepiece && !lks_slice_is(model, "gpt2"))
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "the tokenizer \"%.*s\" (tokenizer.ggml.model) is not supported, only gpt2 and llama",
                        LKS_QUOTED(model));
    if (!load_tokens(&tokenizer->table, vocabulary, err))
        return false;
    return sentencepiece ? load_sentencepiece(tokenizer, vocabulary, err)
                         : load_byte_level(tokenizer, vocabulary, err);
}
