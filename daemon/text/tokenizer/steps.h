/* daemon/text/tokenizer/steps.h: the operations that normalizers and pre-tokenizers are made of. */
#ifndef LKS_DAEMON_TEXT_TOKENIZER_STEPS_H
#define LKS_DAEMON_TEXT_TOKENIZER_STEPS_H

#include "daemon/text/tokenizer/pattern.h"
#include "daemon/text/tokenizer/unicode.h"

#define LKS_MAX_STEPS 16
#define LKS_SPACE_MARKER "\xE2\x96\x81" /* U+2581, SentencePiece's space */

typedef enum {
    LKS_STEP_NORMAL_FORM,
    LKS_STEP_PREPEND,
    LKS_STEP_REPLACE,
    LKS_STEP_SPELL_BYTES, /* in the byte alphabet */
    LKS_STEP_SPLIT,
} lks_step_kind;

/* What becomes of the matches of a split. */
typedef enum {
    LKS_SPLIT_ISOLATED,
    LKS_SPLIT_REMOVED,
    LKS_SPLIT_CONTIGUOUS,
    LKS_SPLIT_WITH_PREVIOUS,
    LKS_SPLIT_WITH_NEXT,
} lks_split_behavior;

typedef struct {
    lks_step_kind kind;
    bool compatible, composed;       /* NORMAL_FORM */
    bool unless_present, first_only; /* PREPEND; first_only is for the start of the whole text */
    lks_split_behavior behavior;     /* SPLIT */
    bool invert;                     /* SPLIT */
    lks_pattern *pattern;            /* REPLACE, SPLIT */
    lks_buffer text;                 /* PREPEND, REPLACE */
} lks_step;

typedef struct {
    lks_step steps[LKS_MAX_STEPS];
    size_t count;
} lks_steps;

/* Each of these appends to the list. Their strings are valid UTF-8, and are copied. */
bool lks_steps_normal_form(lks_steps *list, bool compatible, bool composed, lks_error *err);
bool lks_steps_prepend(lks_steps *list, lks_slice text, bool unless_present, bool first_only, lks_error *err);
bool lks_steps_replace(lks_steps *list, lks_slice pattern, bool is_regex, lks_slice text, lks_error *err);
bool lks_steps_split(lks_steps *list, lks_slice pattern, bool is_regex, lks_split_behavior behavior,
                     bool invert, lks_error *err);
bool lks_steps_digits(lks_steps *list, bool one_by_one, lks_error *err);
bool lks_steps_byte_level(lks_steps *list, bool add_space, bool split_like_gpt2, lks_error *err);
void lks_steps_free(lks_steps *list);

/* The bytes that all steps together may write for a text of this size. Each can multiply its input, so a
 * few hundred bytes of tokenizer.json could otherwise fill the memory. Real pipelines write about 3 times
 * the text. */
static inline size_t lks_room_for_steps(size_t size) {
    return (64 << 10) + 128 * size;
}

/* Applies any step but a split to *text, which then points into out. `first` says that it starts the whole
 * text. What it writes is taken from *room. */
bool lks_step_rewrite(const lks_step *step, lks_matcher *matcher, bool first, lks_marked *text,
                      lks_marked_buffer *out, size_t *room, lks_error *err);
/* Applies a list without splits. *text may then point into scratch. */
bool lks_steps_rewrite(const lks_steps *list, lks_matcher *matcher, lks_marked *text,
                       lks_marked_buffer scratch[2], size_t *room, lks_error *err);

/* Passes each piece of a split to `take`, in order, and stops when that fails. No piece is empty. */
typedef bool lks_piece_taker(void *context, lks_slice piece);
bool lks_step_split(const lks_step *step, lks_matcher *matcher, lks_slice text, lks_piece_taker *take,
                    void *context, lks_error *err);

#endif
