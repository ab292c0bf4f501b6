/* daemon/text/tokenizer/parts.h: what a tokenizer is made of, and the loaders that fill it in. */
#ifndef LKS_DAEMON_TEXT_TOKENIZER_PARTS_H
#define LKS_DAEMON_TEXT_TOKENIZER_PARTS_H

#include "daemon/text/tokenizer/added.h"
#include "daemon/text/tokenizer/bpe.h"
#include "daemon/text/tokenizer/steps.h"

/* How a spelling turns back into bytes. */
typedef struct {
    bool byte_level, byte_fallback;
    lks_buffer space_marker; /* empty if spaces are spelled as themselves */
    bool strip_first_space;
} lks_decoding;

struct lks_tokenizer {
    /* Filled in by a loader. */
    lks_token_table table;
    lks_steps normalizer, pre_tokenizer;
    lks_bpe bpe;
    lks_decoding decoding;
    int32_t roles[LKS_ROLE_COUNT];
    lks_buffer before, after; /* int32_t each: what add_special puts around a text */
    lks_buffer stop_ids;      /* int32_t each */

    /* Derived from those. */
    lks_added_set added_raw, added_normalized;
    lks_string_list bytes; /* by id */
};

bool lks_tokenizer_load_json(lks_tokenizer *tokenizer, const lks_vocabulary *vocabulary, lks_error *err);
bool lks_tokenizer_load_gguf(lks_tokenizer *tokenizer, const lks_vocabulary *vocabulary, lks_error *err);

/* Skips LKS_NO_ID. A failure stays in the buffer, and is checked when loading ends. */
void lks_id_list_add(lks_buffer *list, int32_t id);
/* Makes a token special, and so also a control token that is matched by its spelling. */
void lks_tokenizer_make_special(lks_tokenizer *tokenizer, int32_t id);
/* The same for a token that has a role, unless it is ordinary text: fine-tunes pad with the likes of "!". */
void lks_tokenizer_note_role(lks_tokenizer *tokenizer, int32_t id);

/* Fills in tokenizer->bytes. */
bool lks_tokenizer_prepare_decoding(lks_tokenizer *tokenizer, lks_error *err);

#endif
