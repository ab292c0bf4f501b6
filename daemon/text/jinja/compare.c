/* Equality, order, membership and sorting. Where a byte came from plays no part in them. */
#include "daemon/text/jinja/value.h"

/* The sign of a - b, exactly, or NaN. */
static double compare_numbers(jvalue a, jvalue b) {
    if (lks_j_is_integer(a) && lks_j_is_integer(b))
        return (a.integer > b.integer) - (a.integer < b.integer);
    double x = lks_j_real(a);
    double y = lks_j_real(b);
    if (x != y || a.kind == b.kind)
        return x == y ? 0 : x - y;
    /* The integer may have been rounded. */
    if (x >= 0x1p63)
        return a.kind == J_FLOAT ? 1 : -1;
    return compare_numbers(lks_j_is_integer(a) ? a : lks_j_int((int64_t)x),
                           lks_j_is_integer(b) ? b : lks_j_int((int64_t)y));
}

static size_t common_prefix(jcontext *c, const jlist *a, const jlist *b) {
    size_t i = 0;
    for (; i < a->count && i < b->count && lks_j_equal(c, a->items[i], b->items[i]); i++)
        lks_j_spend(c, 1);
    return i;
}

static bool contains(jcontext *c, jvalue container, jvalue item) {
    if (container.kind == J_STRING) {
        const jtext *needle = lks_j_need_string(c, item, "what is sought in a string");
        return lks_j_find(c, container.text, 0, container.text->size, needle) != J_NOT_FOUND;
    }
    if (container.kind == J_DICT || container.kind == J_KEYS)
        lks_j_need_hashable(c, item);
    if (container.kind == J_DICT)
        return lks_j_dict_find(c, container.dict, item) != NULL;
    const jlist *list = lks_j_iterate(c, container);
    for (size_t i = 0; i < list->count; i++) {
        lks_j_spend(c, 1);
        if (lks_j_equal(c, list->items[i], item))
            return true;
    }
    return false;
}

static bool equal_containers(jcontext *c, jvalue a, jvalue b) {
    size_t count = lks_j_length(c, a);
    if (count != lks_j_length(c, b))
        return false;
    if (lks_j_is_indexed(a))
        return a.list == b.list || common_prefix(c, a.list, b.list) == count;
    for (size_t i = 0; i < count; i++) {
        lks_j_spend(c, 1);
        if (a.kind == J_DICT) {
            const jvalue *other = lks_j_dict_find(c, b.dict, a.dict->entries[i].key);
            if (!other || !lks_j_equal(c, a.dict->entries[i].value, *other))
                return false;
        } else if (!contains(c, b, a.list->items[i])) {
            return false;
        }
    }
    return true;
}

bool lks_j_equal(jcontext *c, jvalue a, jvalue b) {
    if (a.kind == J_STRING && b.kind == J_STRING)
        return a.text->size == b.text->size && lks_j_text_compare(c, a.text, b.text) == 0;
    if (lks_j_is_number(a) && lks_j_is_number(b))
        return compare_numbers(a, b) == 0;
    if (a.kind != b.kind)
        return false;
    if (a.kind == J_NONE || a.kind == J_UNDEFINED)
        return true;
    if (!lks_j_has_length(a) || a.kind == J_VALUES)
        return a.list == b.list; /* identity, whichever pointer the union holds */
    lks_j_enter(c);
    bool equal = equal_containers(c, a, b);
    lks_j_leave(c);
    return equal;
}

static double compare(jcontext *c, jvalue a, jvalue b) {
    if (lks_j_is_number(a) && lks_j_is_number(b))
        return compare_numbers(a, b);
    lks_j_need_defined(c, a);
    lks_j_need_defined(c, b);
    if (a.kind != b.kind || (a.kind != J_STRING && a.kind != J_LIST && a.kind != J_TUPLE))
        lks_j_invalid(c, "cannot order %s and %s", lks_j_kind_name(a.kind), lks_j_kind_name(b.kind));
    if (a.kind == J_STRING)
        return lks_j_text_compare(c, a.text, b.text);
    size_t i = common_prefix(c, a.list, b.list);
    if (i == a.list->count || i == b.list->count)
        return (double)a.list->count - (double)b.list->count;
    lks_j_enter(c);
    double order = compare(c, a.list->items[i], b.list->items[i]);
    lks_j_leave(c);
    return order;
}

bool lks_j_related(jcontext *c, jrelation relation, jvalue a, jvalue b) {
    lks_j_spend(c, 1);
    switch (relation) {
    case J_EQ:
        return lks_j_equal(c, a, b);
    case J_NE:
        return !lks_j_equal(c, a, b);
    case J_LT:
        return compare(c, a, b) < 0;
    case J_LE:
        return compare(c, a, b) <= 0;
    case J_GT:
        return compare(c, a, b) > 0;
    case J_GE:
        return compare(c, a, b) >= 0;
    default:
        return contains(c, b, a) == (relation == J_IN);
    }
}

/* Not qsort, which is not stable and which a failed comparison could not jump out of. */
static void merge_sort(jcontext *c, jentry *entries, jentry *scratch, size_t count, jrelation precedes) {
    if (count < 2)
        return;
    size_t half = count / 2;
    merge_sort(c, entries, scratch, half, precedes);
    merge_sort(c, entries + half, scratch, count - half, precedes);
    for (size_t i = 0; i < half; i++)
        scratch[i] = entries[i];
    for (size_t left = 0, right = half, to = 0; left < half; to++) {
        bool take_right = right < count && lks_j_related(c, precedes, entries[right].key, scratch[left].key);
        entries[to] = take_right ? entries[right++] : scratch[left++];
    }
}

jlist *lks_j_sort(jcontext *c, jentry *entries, size_t count, bool descending) {
    merge_sort(c, entries, lks_j_allocate(c, count / 2, sizeof(jentry)), count, descending ? J_GT : J_LT);
    jlist *sorted = lks_j_list(c, count);
    for (size_t i = 0; i < count; i++)
        lks_j_push(c, sorted, entries[i].value);
    return sorted;
}
