#include "daemon/text/tokenizer/table.h"

#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

uint32_t lks_table_traits(const lks_token_table *table, int64_t id) {
    return id >= 0 && id < table->count ? table->entries[id].traits : 0;
}

lks_slice lks_table_spelling(const lks_token_table *table, int64_t id) {
    if (!lks_table_traits(table, id))
        return lks_slice_of("");
    return (lks_slice){table->spellings.data + table->entries[id].offset, table->entries[id].size};
}

static uint32_t hash_of(lks_slice spelling) {
    return (uint32_t)XXH3_64bits(spelling.data, spelling.size);
}

/* The slot that holds this spelling, or the empty one where it belongs. */
static lks_table_slot *slot_of(const lks_token_table *table, lks_slice spelling, uint32_t hash) {
    for (uint32_t at = hash;; at++) {
        lks_table_slot *slot = &table->slots[at & (table->n_slots - 1)];
        if (slot->id == LKS_NO_ID)
            return slot;
        if (slot->hash == hash && table->entries[slot->id].size == spelling.size &&
            lks_slice_starts(lks_table_spelling(table, slot->id), spelling))
            return slot;
    }
}

int32_t lks_table_find(const lks_token_table *table, lks_slice spelling) {
    return table->slots ? slot_of(table, spelling, hash_of(spelling))->id : LKS_NO_ID;
}

static bool grow_slots(lks_token_table *table) {
    uint32_t n_old = table->n_slots, n_slots = n_old ? n_old * 4 : 2048;
    lks_table_slot *old = table->slots, *slots = malloc(n_slots * sizeof *slots);
    if (!slots)
        return false;
    memset(slots, 0xFF, n_slots * sizeof *slots); /* LKS_NO_ID */
    table->slots = slots;
    table->n_slots = n_slots;
    for (uint32_t i = 0; i < n_old; i++)
        if (old[i].id != LKS_NO_ID)
            *slot_of(table, lks_table_spelling(table, old[i].id), old[i].hash) = old[i];
    free(old);
    return true;
}

static bool grow_entries(lks_token_table *table, uint32_t id) {
    uint32_t capacity = id * 2 + 256;
    lks_table_entry *entries = realloc(table->entries, capacity * sizeof *entries);
    if (!entries)
        return false;
    memset(entries + table->capacity, 0, (capacity - table->capacity) * sizeof *entries);
    table->entries = entries;
    table->capacity = capacity;
    return true;
}

bool lks_table_put(lks_token_table *table, int64_t id, lks_slice spelling, uint32_t traits, lks_error *err) {
    if (id < 0 || id >= LKS_MAX_TOKENS)
        return lks_fail(err, LKS_EFORMAT, "token \"%.*s\" has id %" PRId64 ", outside 0 to %d",
                        LKS_QUOTED(spelling), id, LKS_MAX_TOKENS - 1);
    if (lks_table_traits(table, id))
        return lks_fail(err, LKS_EFORMAT, "tokens \"%.*s\" and \"%.*s\" both have id %" PRId64,
                        LKS_QUOTED(lks_table_spelling(table, id)), LKS_QUOTED(spelling), id);
    size_t offset = table->spellings.size;
    lks_buffer_append(&table->spellings, spelling.data, spelling.size);
    if (!lks_buffer_append(&table->spellings, "", 1) || table->spellings.size > UINT32_MAX ||
        (id >= table->capacity && !grow_entries(table, (uint32_t)id)) ||
        (table->n_used >= table->n_slots / 2 && !grow_slots(table)))
        return lks_tokenizer_no_memory(err);
    table->entries[id] = (lks_table_entry){(uint32_t)offset, (uint32_t)spelling.size, traits};
    if (id >= table->count)
        table->count = (uint32_t)id + 1;
    uint32_t hash = hash_of(spelling);
    lks_table_slot *slot = slot_of(table, spelling, hash);
    if (traits && slot->id == LKS_NO_ID) {
        *slot = (lks_table_slot){(int32_t)id, hash};
        table->n_used++;
    }
    return true;
}

void lks_table_free(lks_token_table *table) {
    lks_buffer_free(&table->spellings);
    free(table->entries);
    free(table->slots);
    *table = (lks_token_table){0};
}
