/* Text to ids, in four stages: cut out the added tokens; normalize what lies between them and cut out the
 * added tokens that ask for that; pre-tokenize into words; run BPE on each word. */
#include <stdlib.h>

#include "daemon/text/tokenizer/parts.h"
#include "proto/log.h"

typedef struct {
    const lks_tokenizer *tokenizer;
    bool parse_control;
    lks_error *err;
    lks_matcher *matcher;
    lks_marked_buffer normalized[2], rewritten[LKS_MAX_STEPS];
    size_t room; /* that is left for those */
    lks_bpe_scratch bpe;
    lks_buffer ids;
} encoder;

/* A text on its way through the pre-tokenizer. */
typedef struct {
    encoder *state;
    size_t step;       /* the next to apply */
    const char *first; /* where the whole text starts, or NULL if it does not start in this piece */
} stage;

/* A split calls this again for each piece, with a later step: at most LKS_MAX_STEPS deep. */
static bool pre_tokenize(void *context, lks_slice piece) {
    const stage *from = context;
    encoder *state = from->state;
    const lks_steps *list = &state->tokenizer->pre_tokenizer;
    bool first = piece.data == from->first;
    lks_marked word = {piece, NULL};
    for (size_t i = from->step; i < list->count; i++) {
        const lks_step *step = &list->steps[i];
        if (step->kind == LKS_STEP_SPLIT) {
            stage next = {state, i + 1, first ? word.text.data : NULL};
            return lks_step_split(step, state->matcher, word.text, pre_tokenize, &next, state->err);
        }
        if (!lks_step_rewrite(step, state->matcher, first, &word, &state->rewritten[i], &state->room,
                              state->err))
            return false;
    }
    return lks_bpe_encode(&state->tokenizer->bpe, word.text, &state->bpe, &state->ids) ||
           lks_tokenizer_no_memory(state->err);
}

typedef bool gap_encoder(encoder *state, lks_marked gap, bool first);

static bool encode_around(encoder *state, const lks_added_set *set, lks_marked in, bool first,
                          gap_encoder *encode_gap) {
    for (size_t at = 0; at < in.text.size;) {
        lks_added_match match = lks_added_next(set, in, at, state->parse_control);
        if (match.start > at && !encode_gap(state, lks_marked_part(in, at, match.start), first && at == 0))
            return false;
        lks_id_list_add(&state->ids, match.id);
        at = match.end;
    }
    return true;
}

static bool encode_normalized(encoder *state, lks_marked gap, bool first) {
    stage start = {state, 0, first ? gap.text.data : NULL};
    return pre_tokenize(&start, gap.text);
}

static bool encode_raw(encoder *state, lks_marked gap, bool first) {
    const lks_tokenizer *tokenizer = state->tokenizer;
    if (tokenizer->added_normalized.nodes.size == 0)
        gap.marks = NULL; /* nothing later reads them */
    return lks_steps_rewrite(&tokenizer->normalizer, state->matcher, &gap, state->normalized, &state->room,
                             state->err) &&
           encode_around(state, &tokenizer->added_normalized, gap, first, encode_normalized);
}

static bool mark_untrusted(const lks_encode_options *options, size_t size, char **marks, lks_error *err) {
    if (options->n_untrusted == 0)
        return true;
    *marks = calloc(size + 1, 1);
    if (!*marks)
        return lks_tokenizer_no_memory(err);
    for (size_t i = 0; i < options->n_untrusted; i++) {
        lks_text_range range = options->untrusted[i];
        if (range.start > range.end || range.end > size ||
            (i > 0 && range.start < options->untrusted[i - 1].end))
            return lks_fail(err, LKS_EINVAL,
                            "the untrusted range %zu to %zu is out of order or outside the text's %zu bytes",
                            range.start, range.end, size);
        memset(*marks + range.start, 1, range.end - range.start);
    }
    return true;
}

static void surround(const lks_tokenizer *tokenizer, lks_buffer *ids) {
    lks_slice before = lks_slice_of_buffer(&tokenizer->before);
    size_t size = ids->size;
    if (!lks_slice_starts(lks_slice_of_buffer(ids), before) && lks_buffer_extend(ids, before.size)) {
        memmove(ids->data + before.size, ids->data, size);
        memcpy(ids->data, before.data, before.size);
    }
    lks_buffer_append(ids, tokenizer->after.data, tokenizer->after.size);
}

static void free_scratch(encoder *state) {
    lks_matcher_close(state->matcher);
    for (size_t i = 0; i < LKS_COUNT(state->normalized); i++)
        lks_marked_buffer_free(&state->normalized[i]);
    for (size_t i = 0; i < LKS_COUNT(state->rewritten); i++)
        lks_marked_buffer_free(&state->rewritten[i]);
    lks_buffer_free(&state->bpe.symbols);
    lks_buffer_free(&state->bpe.queue);
}

bool lks_tokenizer_encode(const lks_tokenizer *tokenizer, const char *text, size_t size,
                          const lks_encode_options *options, int32_t **ids, size_t *n_ids, lks_error *err) {
    *ids = NULL;
    *n_ids = 0;
    lks_slice whole = {text, size};
    size_t valid = lks_valid_prefix(whole);
    if (valid < size)
        return lks_fail(err, LKS_EINVAL, "the text is not valid UTF-8: byte 0x%02X at offset %zu",
                        (unsigned char)text[valid], valid);
    encoder state = {.tokenizer = tokenizer,
                     .parse_control = options->parse_control,
                     .err = err,
                     .matcher = lks_matcher_open(),
                     .room = lks_room_for_steps(size)};
    char *marks = NULL;
    bool ok = (state.matcher || lks_tokenizer_no_memory(err)) && mark_untrusted(options, size, &marks, err) &&
              encode_around(&state, &tokenizer->added_raw, (lks_marked){whole, marks}, true, encode_raw);
    free(marks);
    free_scratch(&state);
    if (ok && options->add_special)
        surround(tokenizer, &state.ids);
    if (!ok || state.ids.failed) {
        lks_buffer_free(&state.ids);
        return ok && lks_tokenizer_no_memory(err);
    }
    if (state.bpe.n_dropped > 0)
        lks_log(LKS_LOG_WARN,
                "the model's vocabulary cannot spell part of the text: %zu of its symbols were left out",
                state.bpe.n_dropped);
    *ids = (void *)state.ids.data;
    *n_ids = state.ids.size / sizeof **ids;
    return true;
}
