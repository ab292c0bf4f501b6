#include "daemon/text/tokenizer/steps.h"

static const char gpt2_split[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

static bool add(lks_steps *list, lks_step step, lks_slice text, lks_error *err) {
    if (list->count == LKS_MAX_STEPS)
        return lks_fail(err, LKS_EUNSUPPORTED, "a normalizer or pre-tokenizer has more than %d steps",
                        LKS_MAX_STEPS);
    lks_step *added = &list->steps[list->count++];
    *added = step;
    return lks_buffer_append(&added->text, text.data, text.size) || lks_tokenizer_no_memory(err);
}

static bool set_pattern(lks_steps *list, lks_slice pattern, bool is_regex, lks_error *err) {
    return lks_pattern_open(&list->steps[list->count - 1].pattern, pattern, is_regex, err);
}

bool lks_steps_normal_form(lks_steps *list, bool compatible, bool composed, lks_error *err) {
    lks_step step = {.kind = LKS_STEP_NORMAL_FORM, .compatible = compatible, .composed = composed};
    return add(list, step, lks_slice_of(""), err);
}

bool lks_steps_prepend(lks_steps *list, lks_slice text, bool unless_present, bool first_only,
                       lks_error *err) {
    lks_step step = {.kind = LKS_STEP_PREPEND, .unless_present = unless_present, .first_only = first_only};
    return add(list, step, text, err);
}

bool lks_steps_replace(lks_steps *list, lks_slice pattern, bool is_regex, lks_slice text, lks_error *err) {
    return add(list, (lks_step){.kind = LKS_STEP_REPLACE}, text, err) &&
           set_pattern(list, pattern, is_regex, err);
}

bool lks_steps_split(lks_steps *list, lks_slice pattern, bool is_regex, lks_split_behavior behavior,
                     bool invert, lks_error *err) {
    lks_step step = {.kind = LKS_STEP_SPLIT, .behavior = behavior, .invert = invert};
    return add(list, step, lks_slice_of(""), err) && set_pattern(list, pattern, is_regex, err);
}

bool lks_steps_digits(lks_steps *list, bool one_by_one, lks_error *err) {
    return lks_steps_split(list, lks_slice_of(one_by_one ? "\\p{N}" : "\\p{N}+"), true, LKS_SPLIT_ISOLATED,
                           false, err);
}

bool lks_steps_byte_level(lks_steps *list, bool add_space, bool split_like_gpt2, lks_error *err) {
    if (add_space && !lks_steps_prepend(list, lks_slice_of(" "), true, false, err))
        return false;
    if (split_like_gpt2 &&
        !lks_steps_split(list, lks_slice_of(gpt2_split), true, LKS_SPLIT_ISOLATED, false, err))
        return false;
    return add(list, (lks_step){.kind = LKS_STEP_SPELL_BYTES}, lks_slice_of(""), err);
}

void lks_steps_free(lks_steps *list) {
    for (size_t i = 0; i < list->count; i++) {
        lks_pattern_close(list->steps[i].pattern);
        lks_buffer_free(&list->steps[i].text);
    }
    list->count = 0;
}

static void prepend(const lks_step *step, bool first, lks_marked in, lks_marked_buffer *out) {
    lks_slice prefix = lks_slice_of_buffer(&step->text);
    if ((first || !step->first_only) && !(step->unless_present && lks_slice_starts(in.text, prefix)))
        lks_marked_put(out, prefix, lks_marked_part(in, 0, 0));
    lks_marked_copy(out, in);
}

static bool fits(const lks_marked_buffer *out, size_t room, lks_error *err) {
    return out->text.size <= room ||
           lks_fail(err, LKS_EUNSUPPORTED,
                    "the tokenizer's normalizer or pre-tokenizer makes a text over 100 times as long");
}

static bool replace(const lks_step *step, lks_matcher *matcher, lks_marked in, lks_marked_buffer *out,
                    size_t room, lks_error *err) {
    lks_match match = {0};
    for (size_t at = 0; lks_pattern_next(step->pattern, matcher, in.text, &match, err); at = match.end) {
        lks_marked_copy(out, lks_marked_part(in, at, match.start));
        if (!match.found)
            return true;
        lks_marked_put(out, lks_slice_of_buffer(&step->text), lks_marked_part(in, match.start, match.end));
        if (!fits(out, room, err))
            return false;
    }
    return false;
}

static void spell_bytes(lks_slice in, lks_buffer *out) {
    char *spelled = lks_buffer_extend(out, 2 * in.size + 2);
    size_t size = 0;
    for (size_t i = 0; spelled && i < in.size; i++)
        size += lks_char_encode(lks_byte_to_char((unsigned char)in.data[i]), spelled + size).size;
    lks_buffer_truncate(out, size);
}

bool lks_step_rewrite(const lks_step *step, lks_matcher *matcher, bool first, lks_marked *text,
                      lks_marked_buffer *out, size_t *room, lks_error *err) {
    if (text->text.size == 0)
        return true;
    lks_buffer_truncate(&out->text, 0);
    lks_buffer_truncate(&out->marks, 0);
    if (step->kind == LKS_STEP_NORMAL_FORM && !lks_normal_form(*text, step->compatible, step->composed, out))
        return lks_tokenizer_no_memory(err);
    if (step->kind == LKS_STEP_REPLACE && !replace(step, matcher, *text, out, *room, err))
        return false;
    if (step->kind == LKS_STEP_PREPEND)
        prepend(step, first, *text, out);
    if (step->kind == LKS_STEP_SPELL_BYTES) /* only in pre-tokenizers, which carry no marks */
        spell_bytes(text->text, &out->text);
    if (out->text.failed || out->marks.failed)
        return lks_tokenizer_no_memory(err);
    if (!fits(out, *room, err))
        return false;
    *room -= out->text.size;
    *text = (lks_marked){lks_slice_of_buffer(&out->text), text->marks ? out->marks.data : NULL};
    return true;
}

bool lks_steps_rewrite(const lks_steps *list, lks_matcher *matcher, lks_marked *text,
                       lks_marked_buffer scratch[2], size_t *room, lks_error *err) {
    for (size_t i = 0; i < list->count; i++)
        if (!lks_step_rewrite(&list->steps[i], matcher, true, text, &scratch[i % 2], room, err))
            return false;
    return true;
}

/* A split cuts the text into matches and the gaps between them, then joins some neighbours again. */
typedef struct {
    const lks_step *step;
    lks_slice text;
    lks_piece_taker *take;
    void *context;
    size_t start, end; /* the piece that may still grow */
    bool after_delimiter;
} splitter;

static bool joins(lks_split_behavior behavior, bool after_delimiter, bool is_delimiter) {
    switch (behavior) {
    case LKS_SPLIT_CONTIGUOUS:
        return after_delimiter == is_delimiter;
    case LKS_SPLIT_WITH_PREVIOUS:
        return !after_delimiter && is_delimiter;
    case LKS_SPLIT_WITH_NEXT:
        return after_delimiter && !is_delimiter;
    default:
        return false;
    }
}

static bool end_piece(splitter *split) {
    lks_slice piece = lks_slice_part(split->text, split->start, split->end);
    bool removed = split->step->behavior == LKS_SPLIT_REMOVED && split->after_delimiter;
    split->start = split->end;
    return removed || piece.size == 0 || split->take(split->context, piece);
}

static bool advance(splitter *split, size_t end, bool is_match) {
    bool is_delimiter = is_match != split->step->invert;
    if (!joins(split->step->behavior, split->after_delimiter, is_delimiter) && !end_piece(split))
        return false;
    split->end = end;
    split->after_delimiter = is_delimiter;
    return true;
}

bool lks_step_split(const lks_step *step, lks_matcher *matcher, lks_slice text, lks_piece_taker *take,
                    void *context, lks_error *err) {
    splitter split = {.step = step, .text = text, .take = take, .context = context};
    lks_match match = {0};
    do {
        if (!lks_pattern_next(step->pattern, matcher, text, &match, err) ||
            (match.start > split.end && !advance(&split, match.start, false)) ||
            (match.found && !advance(&split, match.end, true)))
            return false;
    } while (match.found);
    return end_piece(&split);
}
