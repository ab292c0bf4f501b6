/* Attributes, items and slices. As in Jinja, a.b falls back on a['b'] and the other way round. */
#include "daemon/text/jinja/builtins.h"
#include "daemon/text/jinja/evaluator.h"

static jvalue missing(jvalue owner, const jtext *name) {
    return (jvalue){.kind = J_UNDEFINED, .owner = (uint8_t)owner.kind, .text = name};
}

jvalue lks_j_attribute(jcontext *c, jvalue owner, const jtext *name) {
    lks_j_need_defined(c, owner);
    jvalue found =
        owner.kind == J_LOOP ? lks_j_loop_attribute(c, owner.loop, name) : lks_j_method(c, owner, name);
    if (found.kind != J_ABSENT)
        return found;
    const jvalue *member = NULL;
    if (owner.kind == J_DICT || owner.kind == J_NAMESPACE)
        member = lks_j_dict_find(c, owner.dict, lks_j_string(name));
    return member ? *member : missing(owner, name);
}

static jvalue character_at(jcontext *c, const jtext *text, size_t index) {
    size_t from = lks_j_offset_of(c, text, index);
    size_t to = from;
    lks_j_next_char(text, &to);
    return lks_j_string(lks_j_substring(c, text, from, to));
}

jvalue lks_j_item(jcontext *c, jvalue owner, jvalue key) {
    lks_j_need_defined(c, owner);
    const jvalue *member = owner.kind == J_DICT ? lks_j_dict_find(c, owner.dict, key) : NULL;
    if (member)
        return *member;
    if (key.kind == J_STRING)
        return lks_j_attribute(c, owner, key.text);
    if (lks_j_is_integer(key) && (owner.kind == J_STRING || lks_j_is_indexed(owner))) {
        int64_t length = (int64_t)lks_j_length(c, owner);
        int64_t index = key.integer < 0 ? key.integer + length : key.integer;
        if (index >= 0 && index < length)
            return owner.kind == J_STRING ? character_at(c, owner.text, (size_t)index)
                                          : owner.list->items[index];
    }
    return missing(owner, NULL);
}

uint64_t lks_j_count_steps(int64_t start, int64_t stop, int64_t step) {
    if (step > 0)
        return start < stop ? ((uint64_t)stop - (uint64_t)start - 1) / (uint64_t)step + 1 : 0;
    return start > stop ? ((uint64_t)start - (uint64_t)stop - 1) / (0 - (uint64_t)step) + 1 : 0;
}

/* Brings a bound into [0, length], or into [-1, length - 1] for a slice that runs backwards. */
static int64_t clamp_bound(int64_t bound, int64_t length, bool backwards) {
    int64_t index = bound < 0 ? bound + length : bound;
    if (index < 0)
        return -(int64_t)backwards;
    return index >= length ? length - backwards : index;
}

static jlist *pick(jcontext *c, const jlist *list, int64_t first, size_t count, int64_t stride) {
    if (stride == 1)
        return lks_j_list_view(c, list->items + first, count);
    jlist *picked = lks_j_list(c, count);
    for (size_t i = 0; i < count; i++)
        lks_j_push(c, picked, list->items[first + (int64_t)i * stride]);
    return picked;
}

jvalue lks_j_slice(jcontext *c, jvalue owner, jvalue start, jvalue stop, jvalue step) {
    lks_j_need_defined(c, owner);
    if (owner.kind != J_STRING && !lks_j_is_indexed(owner))
        lks_j_invalid(c, "%s cannot be sliced", lks_j_kind_name(owner.kind));
    int64_t stride = lks_j_optional_int(c, step, 1, "a slice's step");
    if (!stride)
        lks_j_invalid(c, "a slice's step is 0");
    bool backwards = stride < 0;
    int64_t length = (int64_t)lks_j_length(c, owner);
    int64_t first = lks_j_optional_int(c, start, backwards ? INT64_MAX : 0, "a slice's start");
    int64_t end = lks_j_optional_int(c, stop, backwards ? INT64_MIN : INT64_MAX, "a slice's end");
    first = clamp_bound(first, length, backwards);
    size_t count = lks_j_count_steps(first, clamp_bound(end, length, backwards), stride);
    if (owner.kind != J_STRING) {
        owner.list = pick(c, owner.list, first, count, stride);
    } else if (stride == 1) {
        size_t from = lks_j_offset_of(c, owner.text, (size_t)first);
        owner.text =
            lks_j_substring(c, owner.text, from, lks_j_offset_of(c, owner.text, (size_t)first + count));
    } else {
        const jlist *picked = pick(c, lks_j_iterate(c, owner), first, count, stride);
        size_t begin = c->output.size;
        for (size_t i = 0; i < count; i++)
            lks_j_write(c, picked->items[i].text);
        owner.text = lks_j_take(c, begin);
    }
    return owner;
}
