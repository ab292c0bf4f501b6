#include "worker/draft/penalties.h"

#include "kernels/backend.h"

void lks_count_in_reply(lks_buffer *uses, uint32_t token) {
    lks_token_use *items = LKS_ITEMS(*uses, lks_token_use);
    for (uint32_t i = 0; i < LKS_N_ITEMS(*uses, lks_token_use); i++)
        if (items[i].token == token) {
            items[i].in_reply++;
            return;
        }
    lks_buffer_append(uses, &(lks_token_use){.token = token, .in_reply = 1}, sizeof *items);
}

/* Must not depend on whether the daemon or the worker counted a token. */
void lks_add_adjustments(lks_buffer *adjustments, const lks_sampling *sampling, const lks_buffer *uses,
                         uint32_t vocab) {
    for (uint32_t i = 0; i < LKS_N_ITEMS(*uses, lks_token_use); i++) {
        lks_token_use use = LKS_ITEMS(*uses, lks_token_use)[i];
        float penalty = use.in_reply
                            ? (float)use.in_reply * sampling->frequency_penalty + sampling->presence_penalty
                            : 0.0f;
        lks_adjustment adjustment = {
            .token = use.token,
            .repeat = use.in_prompt || use.in_reply ? sampling->repetition_penalty : 1.0f,
            .add = use.bias - penalty,
        };
        if (use.token < vocab && (adjustment.repeat != 1.0f || adjustment.add != 0.0f))
            lks_buffer_append(adjustments, &adjustment, sizeof adjustment);
    }
}
