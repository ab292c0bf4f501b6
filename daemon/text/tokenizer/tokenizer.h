/* daemon/text/tokenizer/tokenizer.h: text to ids and back. A tokenizer never changes once it is open, so
 * any number of threads may use it at once. Opening and encoding are slow work: keep them off the loop.
 *
 * A control token is an added token that is flagged special, or one that is spelled as a tag, such as
 * <think>, </tool_call> or [INST]. Other added tokens (runs of spaces, words) are merely text. */
#ifndef LKS_DAEMON_TEXT_TOKENIZER_TOKENIZER_H
#define LKS_DAEMON_TEXT_TOKENIZER_TOKENIZER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "proto/buffer.h"
#include "proto/error.h"
#include "proto/vocabulary.h"

#define LKS_NO_ID (-1)

typedef struct lks_tokenizer lks_tokenizer;

/* The caller owns *out, which is NULL on failure. Nothing of the vocabulary is kept, so it may be freed.
 * LKS_VOCABULARY_NONE is an error: such a model has no tokenizer to open. */
bool lks_tokenizer_open(lks_tokenizer **out, const lks_vocabulary *vocabulary, lks_error *err);
void lks_tokenizer_close(lks_tokenizer *tokenizer); /* Accepts NULL. */

/* One more than the largest id. A model's embedding may be padded beyond it. */
uint32_t lks_tokenizer_size(const lks_tokenizer *tokenizer);

/* ---- Encoding ---- */

typedef struct {
    size_t start, end; /* bytes [start, end) */
} lks_text_range;

typedef struct {
    /* Put BOS before and EOS after the text, each only if the model asks for it. A text that already starts
     * with the BOS token gets no second one. Leave it off for a rendered chat template. */
    bool add_special;
    /* Spellings of control tokens become those tokens. When it is off, all of the text is untrusted. */
    bool parse_control;
    /* Ascending and not overlapping. No control token is made from any of these bytes, by any route; text
     * that spells none gets the same ids as it would without ranges. */
    const lks_text_range *untrusted;
    size_t n_untrusted;
} lks_encode_options;

/* The caller frees *ids, which is NULL on failure and may be NULL when *n_ids is 0. NUL is ordinary text.
 * Invalid UTF-8 is LKS_EINVAL, with its offset. What the vocabulary cannot spell at all becomes the unknown
 * token or, if there is none, is left out with a warning in the log. */
bool lks_tokenizer_encode(const lks_tokenizer *tokenizer, const char *text, size_t size,
                          const lks_encode_options *options, int32_t **ids, size_t *n_ids, lks_error *err);

/* ---- Decoding. An id outside the tokenizer has no bytes and no properties. ---- */

/* The bytes that a token adds to a text, borrowed, never NULL and not ended by NUL. They may be part of a
 * UTF-8 character. A control token gives its spelling. SentencePiece puts a space before a text's first
 * word: `starts_text` takes it off, and is for the first token of a chat reply, not of a continuation. */
const char *lks_tokenizer_bytes(const lks_tokenizer *tokenizer, int32_t id, bool starts_text, size_t *size);
/* Appends the bytes of a whole text to out, with or without its special tokens. The result need not be
 * valid UTF-8. Returns false if memory ran out. */
bool lks_tokenizer_decode(const lks_tokenizer *tokenizer, const int32_t *ids, size_t n_ids, bool keep_special,
                          lks_buffer *out);

bool lks_tokenizer_is_control(const lks_tokenizer *tokenizer, int32_t id);
/* The control tokens that a reply does not show: <|im_end|> is special, <think> is not. */
bool lks_tokenizer_is_special(const lks_tokenizer *tokenizer, int32_t id);
/* The token with exactly this spelling in the vocabulary, such as "</think>", or LKS_NO_ID. */
int32_t lks_tokenizer_find(const lks_tokenizer *tokenizer, const char *spelling);

/* ---- Tokens with a role ---- */

typedef enum { LKS_ROLE_BOS, LKS_ROLE_EOS, LKS_ROLE_UNK, LKS_ROLE_PAD, LKS_ROLE_COUNT } lks_token_role;

/* LKS_NO_ID if the model has none. */
int32_t lks_tokenizer_role_id(const lks_tokenizer *tokenizer, lks_token_role role);
/* For a template's bos_token, eos_token and so on. Borrowed, ended by NUL, and "" if the model has none. */
const char *lks_tokenizer_role_text(const lks_tokenizer *tokenizer, lks_token_role role);

/* The tokens that end a reply, ascending and borrowed: the vocabulary's stop_ids, EOS, EOT, EOM, and
 * well-known ends of turn such as <|im_end|> and <|eot_id|>. */
const int32_t *lks_tokenizer_stop_ids(const lks_tokenizer *tokenizer, size_t *n_ids);
bool lks_tokenizer_is_stop(const lks_tokenizer *tokenizer, int32_t id);

#endif
