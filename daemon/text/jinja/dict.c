/* Dicts in order of insertion, which also hold namespaces and each scope's variables. */
#include "daemon/text/jinja/value.h"

#include <string.h>
#include <xxhash.h>

enum { LARGEST_UNHASHED = 8 };

jdict *lks_j_dict(jcontext *c) {
    return lks_j_duplicate(c, &(jdict){.position = c->position}, sizeof(jdict));
}

static bool is_hashable(jcontext *c, jvalue key) {
    if (key.kind != J_TUPLE)
        return key.kind != J_LIST && key.kind != J_DICT && key.kind != J_KEYS && key.kind != J_ITEMS;
    bool hashable = true;
    lks_j_enter(c);
    lks_j_spend(c, key.list->count);
    for (size_t i = 0; hashable && i < key.list->count; i++)
        hashable = is_hashable(c, key.list->items[i]);
    lks_j_leave(c);
    return hashable;
}

void lks_j_need_hashable(jcontext *c, jvalue key) {
    if (!is_hashable(c, key))
        lks_j_invalid(c, "this %s cannot be a key", lks_j_kind_name(key.kind));
}

static size_t hash(jcontext *c, jvalue key) {
    if (key.kind == J_STRING) {
        lks_j_spend_bytes(c, key.text->size);
        return XXH3_64bits(key.text->bytes, key.text->size);
    }
    /* 1, 1.0 and true are one key, and adding 0 turns -0.0 into 0.0. */
    double number = lks_j_is_number(key) ? lks_j_real(key) + 0.0 : 0;
    return XXH3_64bits(&number, sizeof number);
}

/* The slot that holds the key, or the empty one where it belongs. */
static uint32_t *find_slot(jcontext *c, const jdict *dict, jvalue key) {
    size_t mask = 2 * dict->capacity - 1;
    size_t at = hash(c, key) & mask;
    while (dict->slots[at] && !lks_j_equal(c, dict->entries[dict->slots[at] - 1].key, key)) {
        lks_j_spend(c, 1);
        at = (at + 1) & mask;
    }
    return &dict->slots[at];
}

jvalue *lks_j_dict_find(jcontext *c, const jdict *dict, jvalue key) {
    if (dict->slots) {
        uint32_t number = *find_slot(c, dict, key);
        return number ? &dict->entries[number - 1].value : NULL;
    }
    for (size_t i = 0; i < dict->count; i++)
        if (lks_j_equal(c, dict->entries[i].key, key))
            return &dict->entries[i].value;
    return NULL;
}

static void enlarge(jcontext *c, jdict *dict) {
    dict->entries = lks_j_grow(c, dict->entries, dict->count, &dict->capacity, sizeof(jentry));
    if (dict->capacity <= LARGEST_UNHASHED)
        return;
    dict->slots = lks_j_allocate(c, 2 * dict->capacity, sizeof(uint32_t));
    memset(dict->slots, 0, 2 * dict->capacity * sizeof(uint32_t));
    for (size_t i = 0; i < dict->count; i++)
        *find_slot(c, dict, dict->entries[i].key) = (uint32_t)i + 1;
}

void lks_j_dict_set(jcontext *c, jdict *dict, jvalue key, jvalue value) {
    lks_j_need_hashable(c, key);
    jvalue *old = lks_j_dict_find(c, dict, key);
    if (!old || !(value.kind == J_NONE || lks_j_is_number(value)))
        lks_j_note_change(c, dict->position);
    if (old) {
        *old = value;
        return;
    }
    if (!dict->entries || dict->count == dict->capacity)
        enlarge(c, dict);
    dict->entries[dict->count++] = (jentry){key, value};
    if (dict->slots)
        *find_slot(c, dict, key) = (uint32_t)dict->count;
}

jlist *lks_j_dict_view(jcontext *c, const jdict *dict, jkind view) {
    jlist *list = lks_j_list(c, dict->count);
    for (size_t i = 0; i < dict->count; i++) {
        jentry entry = dict->entries[i];
        if (view == J_ITEMS) {
            jvalue pair[] = {entry.key, entry.value};
            lks_j_push(c, list,
                       lks_j_sequence(J_TUPLE, lks_j_list_view(c, lks_j_duplicate(c, pair, sizeof pair), 2)));
        } else {
            lks_j_push(c, list, view == J_KEYS ? entry.key : entry.value);
        }
    }
    return list;
}
