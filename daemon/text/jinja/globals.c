/* The functions that every template can call. */
#include "daemon/text/jinja/builtins.h"
#include "daemon/text/jinja/print.h"

#include <stdio.h>
#include <string.h>

static jvalue range(jcontext *c, const jcall *call) {
    enum { LONGEST_RANGE = 100000 }; /* that of Jinja's sandbox */
    int64_t bounds[3] = {0, 0, 1};
    bool only_stop = call->given[1].kind == J_ABSENT;
    bool untrusted = false;
    for (int i = 0; i < 3 - only_stop; i++) {
        if (call->given[i].kind != J_ABSENT)
            bounds[i + only_stop] = lks_j_need_int(c, call->given[i], "an argument of 'range'");
        untrusted |= call->given[i].untrusted;
    }
    if (!bounds[2])
        lks_j_invalid(c, "the step of 'range' is 0");
    uint64_t count = lks_j_count_steps(bounds[0], bounds[1], bounds[2]);
    if (count > LONGEST_RANGE)
        lks_j_invalid(c, "a range of %llu passed the limit of %d items", (unsigned long long)count,
                      LONGEST_RANGE);
    jlist *list = lks_j_list(c, count);
    for (uint64_t i = 0; i < count; i++)
        lks_j_push(
            c, list,
            lks_j_tainted(lks_j_int((int64_t)((uint64_t)bounds[0] + i * (uint64_t)bounds[2])), untrusted));
    return lks_j_sequence(J_RANGE, list);
}

static void copy_entries(jcontext *c, jdict *to, const jdict *from) {
    for (size_t i = 0; i < from->count; i++)
        lks_j_dict_set(c, to, from->entries[i].key, from->entries[i].value);
}

static void copy_pairs(jcontext *c, jdict *to, const jlist *pairs) {
    lks_j_spend(c, pairs->count);
    for (size_t i = 0; i < pairs->count; i++) {
        const jlist *pair = lks_j_iterate(c, pairs->items[i]);
        if (pair->count != 2)
            lks_j_invalid(c, "an entry of a dict has 2 items, not %zu", pair->count);
        lks_j_dict_set(c, to, pair->items[0], pair->items[1]);
    }
}

static jvalue make_mapping(jcontext *c, const jcall *call) {
    const jlist *given = call->all.positional;
    jdict *dict = lks_j_dict(c);
    if (given->count > 1)
        lks_j_invalid(c, "'%s' takes at most 1 positional argument", lks_j_kind_name((jkind)call->variant));
    if (given->count && given->items[0].kind == J_DICT) {
        copy_entries(c, dict, given->items[0].dict);
    } else if (given->count) {
        lks_j_need_defined(c, given->items[0]);
        copy_pairs(c, dict, lks_j_iterate(c, given->items[0]));
    }
    copy_entries(c, dict, call->all.named);
    return lks_j_mapping((jkind)call->variant, dict);
}

static jvalue raise_exception(jcontext *c, const jcall *call) {
    const jtext *message = lks_j_to_text(c, call->given[0]);
    if (lks_j_byte_at(message, 0) == '\0')
        lks_j_invalid(c, "the template refused the request");
    lks_j_fail_verbatim(c, message->bytes,
                        (int)(message->size < sizeof c->err->text ? message->size : sizeof c->err->text));
}

/* Writes the directive at the offset, and returns the offset past it. */
static size_t write_directive(jcontext *c, const jtext *format, size_t at, const struct tm *local) {
    size_t last = at + 1 + (lks_j_byte_at(format, at + 1) && strchr("-_0^#", format->bytes[at + 1]));
    char letter = lks_j_byte_at(format, last);
    if (letter < ' ' || letter > '~') {
        lks_j_write_part(c, format, at, at + 1);
        return at + 1;
    }
    char directive[4] = {0};
    char shown[128] = "";
    memcpy(directive, format->bytes + at, last + 1 - at);
    lks_j_spend(c, 20);
    if (letter == 'f') /* Python's microseconds */
        snprintf(shown, sizeof shown, "%06d", 0);
    else if (letter != 'z' && letter != 'Z') /* Python's datetime.now() has no zone. */
        shown[strftime(shown, sizeof shown, directive, local)] = '\0';
    lks_j_write_word(c, shown, lks_j_any_untrusted(lks_j_substring(c, format, at, last + 1)));
    return last + 1;
}

static jvalue strftime_now(jcontext *c, const jcall *call) {
    static const jtext percent = J_LITERAL("%");
    const jtext *format = lks_j_need_string(c, call->given[0], "the format");
    struct tm local;
    if (!localtime_r(&c->now, &local))
        lks_j_invalid(c, "the time %lld is out of range", (long long)c->now);
    size_t start = c->output.size;
    size_t from = 0;
    for (size_t at = 0; (at = lks_j_find(c, format, from, format->size, &percent)) != J_NOT_FOUND;) {
        lks_j_write_part(c, format, from, at);
        from = write_directive(c, format, at, &local);
    }
    lks_j_write_part(c, format, from, format->size);
    return lks_j_string(lks_j_take(c, start));
}

const jbuiltin lks_j_globals[] = {
    {"range", range, "start stop step ", 1, 0},        {"dict", make_mapping, NULL, 0, J_DICT},
    {"namespace", make_mapping, NULL, 0, J_NAMESPACE}, {"raise_exception", raise_exception, "message ", 1, 0},
    {"strftime_now", strftime_now, "format ", 1, 0},   {0},
};
