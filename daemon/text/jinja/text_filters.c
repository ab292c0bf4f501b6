/* The filters that turn their input into a string first. */
#include "daemon/text/jinja/builtins.h"
#include "daemon/text/jinja/print.h"

static jvalue to_string(jcontext *c, const jcall *call) {
    return (jvalue){
        .kind = J_STRING, .markup = call->self.markup || call->variant, .text = lks_j_to_text(c, call->self)};
}

static jvalue escape(jcontext *c, const jcall *call) {
    return lks_j_escape(c, call->self);
}

static jvalue change_case(jcontext *c, const jcall *call) {
    return lks_j_string(lks_j_change_case(c, lks_j_to_text(c, call->self), (jcasing)call->variant));
}

static jvalue format(jcontext *c, const jcall *call) {
    if (call->all.named->count && call->all.positional->count)
        lks_j_invalid(c, "'format' takes positional or named arguments, not both");
    jvalue values = call->all.named->count ? lks_j_mapping(J_DICT, call->all.named)
                                           : lks_j_sequence(J_TUPLE, call->all.positional);
    return lks_j_string(lks_j_format_percent(c, lks_j_to_text(c, call->self), values));
}

static jvalue indent(jcontext *c, const jcall *call) {
    static const jtext newline = J_LITERAL("\n");
    const jtext *prefix =
        lks_j_indentation(c, call->given[0].kind == J_ABSENT ? lks_j_int(4) : call->given[0]);
    const jtext *text = lks_j_concatenate(c, lks_j_need_string(c, call->self, "what to indent"), &newline);
    const jlist *lines = lks_j_split_lines(c, text, true);
    const jlist *bare_lines = lks_j_split_lines(c, text, false);
    size_t start = c->output.size;
    for (size_t i = 0; i < lines->count; i++) {
        const jtext *bare = bare_lines->items[i].text;
        if (i ? bare->size || lks_j_truth(call->given[2]) : lks_j_truth(call->given[1]))
            lks_j_write(c, prefix);
        lks_j_write(c, bare);
        if (i + 1 < lines->count)
            lks_j_write_word(c, "\n", lks_j_untrusted_at(lines->items[i].text, bare->size));
    }
    return lks_j_string(lks_j_take(c, start));
}

const jbuiltin lks_j_text_filters[] = {
    {"trim", lks_j_strip, "chars ", 0, J_LEFT | J_RIGHT},
    {"string", to_string, "", 0, false},
    {"safe", to_string, "", 0, true},
    {"escape", escape, "", 0, 0},
    {"e", escape, "", 0, 0},
    {"lower", change_case, "", 0, J_LOWER},
    {"upper", change_case, "", 0, J_UPPER},
    {"capitalize", change_case, "", 0, J_CAPITALIZE},
    {"title", change_case, "", 0, J_TITLE_FILTER},
    {"replace", lks_j_replace, "old new count ", 2, 0},
    {"format", format, NULL, 0, 0},
    {"indent", indent, "width first blank ", 0, 0},
    {0},
};
