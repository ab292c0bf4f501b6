#include "client/cli/check/guess.h"

uint32_t lks_guess_length(const lks_guess *guess) {
    uint32_t length = 1;
    for (size_t i = 0; i < guess->n_runs; i++)
        length += guess->runs[i] + 1u;
    return length;
}

static bool is_right(const lks_guess *guess, uint32_t index) {
    uint32_t wrong = 0;
    for (size_t i = 0; wrong < index; i++)
        wrong += guess->runs[i % guess->n_runs] + 1u;
    return wrong > index;
}

bool lks_guess_describe(const lks_guess *guess, const json_t *ids, uint32_t first, uint32_t vocabulary,
                        json_t *sequence, lks_error *err) {
    json_t *width = guess->width == LKS_AUTO_WIDTH ? json_string("auto") : json_integer(guess->width);
    if (!lks_json_set(sequence, "draft_width", width, err))
        return false;
    if (guess->n_runs == 0)
        return true;
    json_t *tokens = json_array();
    bool ok = lks_json_set(sequence, "draft_tokens", tokens, err);
    for (uint32_t i = 0; ok && first + i < json_array_size(ids); i++) {
        json_int_t id = json_integer_value(json_array_get(ids, first + i)) + !is_right(guess, i);
        ok = json_array_append_new(tokens, json_integer(id % vocabulary)) == 0 || lks_out_of_memory(err);
    }
    return ok;
}

lks_draft_tally lks_guess_foresee(const lks_guess *guess, uint32_t n_tokens) {
    lks_draft_tally tally = {0};
    if (guess->n_runs == 0 || guess->width == LKS_AUTO_WIDTH)
        return tally;
    for (uint32_t done = 1; done < n_tokens;) {
        /* The last token needs no draft. */
        uint32_t width = guess->width < n_tokens - done ? guess->width : n_tokens - done - 1, accepted = 0;
        while (accepted < width && is_right(guess, done + accepted))
            accepted++;
        tally.drafted += width;
        tally.accepted += accepted;
        done += accepted + 1;
    }
    return tally;
}
