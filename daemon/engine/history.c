#include "daemon/engine/history.h"

#include <stdlib.h>

#define FIRST_TABLE_BITS 6
#define GOLDEN32 0x9E3779B9u

static uint32_t *find_cell(const lks_history *history, uint32_t token) {
    const lks_token_use *uses = LKS_ITEMS(history->uses, lks_token_use);
    uint32_t at = token * GOLDEN32 >> (32 - history->table_bits);
    while (history->table[at] && uses[history->table[at] - 1].token != token)
        at = (at + 1) & ((1u << history->table_bits) - 1);
    return &history->table[at];
}

static bool keep_half_empty(lks_history *history) {
    uint32_t count = LKS_N_ITEMS(history->uses, lks_token_use);
    if (history->table && count < 1u << (history->table_bits - 1))
        return true;
    uint32_t bits = history->table ? history->table_bits + 1 : FIRST_TABLE_BITS;
    uint32_t *table = calloc((size_t)1 << bits, sizeof *table);
    if (!table)
        return false;
    free(history->table);
    history->table = table;
    history->table_bits = bits;
    for (uint32_t i = 0; i < count; i++)
        *find_cell(history, LKS_ITEMS(history->uses, lks_token_use)[i].token) = i + 1;
    return true;
}

bool lks_history_add(lks_history *history, lks_token_use use) {
    if (!keep_half_empty(history))
        return false;
    uint32_t *cell = find_cell(history, use.token);
    if (*cell) {
        lks_token_use *known = &LKS_ITEMS(history->uses, lks_token_use)[*cell - 1];
        known->in_prompt += use.in_prompt;
        known->in_reply += use.in_reply;
        known->bias += use.bias;
        return true;
    }
    if (!lks_buffer_append(&history->uses, &use, sizeof use))
        return false;
    *cell = LKS_N_ITEMS(history->uses, lks_token_use);
    return true;
}

void lks_history_free(lks_history *history) {
    lks_buffer_free(&history->uses);
    free(history->table);
    *history = (lks_history){0};
}
