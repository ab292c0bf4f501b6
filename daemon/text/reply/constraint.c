#include "daemon/text/reply/constraint.h"

#include <string.h>

#include "daemon/text/grammar/characters.h"
#include "daemon/text/grammar/schema.h"
#include "daemon/text/json_write.h"
#include "daemon/text/reply/states.h"

#define WORD(text) lks_word(grammar, text)

typedef struct {
    lks_grammar *grammar;
    const lks_syntax *syntax;
    const json_t *schema;
} tool_context;

static lks_rule xml_parameter(const void *context, const char *name, lks_value_rules value) {
    const tool_context *tool = context;
    lks_grammar *grammar = tool->grammar;
    bool is_text = lks_is_written_as_text(lks_property_types(tool->schema, name));
    lks_rule content = is_text ? lks_either(grammar, value.text, value.null) : value.json;
    return LKS_CHAIN(grammar, WORD(tool->syntax->parameter), WORD(name), WORD(">\n"), content, WORD("\n"),
                     WORD(tool->syntax->parameter_end), WORD("\n"));
}

static lks_rule dsml_parameter(const void *context, const char *name, lks_value_rules value) {
    const tool_context *tool = context;
    lks_grammar *grammar = tool->grammar;
    lks_rule content = lks_either(grammar, lks_both(grammar, WORD("true\">"), value.text),
                                  lks_both(grammar, WORD("false\">"), value.json));
    return LKS_CHAIN(grammar, WORD(tool->syntax->parameter), WORD(name), WORD("\" string=\""), content,
                     WORD(tool->syntax->parameter_end), WORD("\n"));
}

static lks_rule json_call(lks_grammar *grammar, const lks_syntax *syntax, const char *name,
                          lks_rule arguments) {
    lks_rule blank = lks_blank(grammar),
             id = lks_either(grammar, lks_bytes(grammar, '0', '9'),
                             lks_either(grammar, lks_bytes(grammar, 'a', 'z'), lks_bytes(grammar, 'A', 'Z')));
    id = lks_repeat(grammar, id, 9, 9); /* Mistral's models make one up */
    if (syntax->style == LKS_CALLS_NAMED)
        return LKS_CHAIN(grammar, WORD(name),
                         lks_maybe(grammar, lks_both(grammar, WORD(syntax->call_id), id)),
                         WORD(syntax->arguments), blank, arguments);
    lks_rule last = syntax->style == LKS_CALLS_LIST
                        ? lks_maybe(grammar, LKS_CHAIN(grammar, WORD(", \"id\": \""), id, WORD("\"")))
                        : LKS_EMPTY;
    lks_buffer quoted = {0};
    lks_write_text(&quoted, name);
    lks_rule call = LKS_CHAIN(grammar, WORD("{"), blank, WORD("\"name\":"), blank,
                              quoted.failed ? LKS_NEVER : WORD(quoted.data), WORD(","), blank,
                              WORD(syntax->style == LKS_CALLS_BARE ? "\"parameters\":" : "\"arguments\":"),
                              blank, arguments, last, blank, WORD("}"));
    lks_buffer_free(&quoted);
    return call;
}

static bool one_call(const tool_context *tool, const char *name, lks_rule *call, lks_error *err) {
    lks_grammar *grammar = tool->grammar;
    const lks_syntax *syntax = tool->syntax;
    bool is_xml = syntax->style == LKS_CALLS_XML, is_tagged = is_xml || syntax->style == LKS_CALLS_DSML;
    const lks_parameter_form form = {tool, is_xml ? xml_parameter : dsml_parameter, syntax->parameter_end};
    lks_rule arguments = LKS_NEVER;
    if (!name[0] || strlen(name) > LKS_MOST_NAME_BYTES ||
        ((is_tagged || syntax->style == LKS_CALLS_NAMED) && strpbrk(name, LKS_BLANKS "\"<>[]{,")))
        return lks_fail(err, LKS_EUNSUPPORTED, "this model's calls cannot hold its name");
    if (!(is_tagged ? lks_parameters_rule(grammar, tool->schema, &form, &arguments, err)
                    : lks_schema_rule(grammar, tool->schema, LKS_JSON_OBJECT, &arguments, err)))
        return false;
    /* DeepSeek's program leaves an empty line where there are no parameters. */
    *call = is_tagged ? LKS_CHAIN(grammar, WORD(syntax->function), WORD(name), WORD(is_xml ? ">\n" : "\">\n"),
                                  arguments, lks_maybe(grammar, WORD("\n")), WORD(syntax->function_end))
                      : json_call(grammar, syntax, name, arguments);
    return true;
}

static lks_rule some_calls(lks_grammar *grammar, const lks_reply_form *form, lks_rule call) {
    const lks_syntax *syntax = form->syntax;
    const uint32_t n_more = form->takes_one_call ? 0 : LKS_UNBOUNDED;
    lks_rule blank = lks_blank(grammar), opening = WORD(syntax->calls), closing = WORD(syntax->calls_end);
    if (syntax->style == LKS_CALLS_BARE) /* Llama's templates take back only one. */
        return lks_both(grammar, lks_maybe(grammar, opening), call);
    if (syntax->style == LKS_CALLS_LIST) {
        lks_rule more = lks_repeat(grammar, LKS_CHAIN(grammar, WORD(","), blank, call), 0, n_more);
        return LKS_CHAIN(grammar, opening, blank, WORD("["), blank, call, more, blank, WORD("]"));
    }
    if (syntax->style != LKS_CALLS_DSML)
        call = LKS_CHAIN(grammar, opening, blank, call, closing == LKS_EMPTY ? LKS_EMPTY : blank, closing);
    lks_rule calls = lks_both(grammar, call, lks_repeat(grammar, lks_both(grammar, blank, call), 0, n_more));
    return syntax->style == LKS_CALLS_DSML ? LKS_CHAIN(grammar, opening, blank, calls, blank, closing)
                                           : calls;
}

static bool calls_rule(lks_grammar *grammar, const lks_reply_form *form, const char *only, lks_rule *calls,
                       lks_error *err) {
    lks_rule any = LKS_NEVER, call = LKS_NEVER;
    for (void *at = json_object_iter(form->tools); at; at = json_object_iter_next(form->tools, at)) {
        const char *name = json_object_iter_key(at);
        if (only && strcmp(name, only) != 0)
            continue;
        if (!one_call(&(tool_context){grammar, form->syntax, json_object_iter_value(at)}, name, &call, err))
            return lks_fail(err, err->code, "the tool %.100s: %s", name, err->text);
        any = lks_either(grammar, any, call);
    }
    *calls = some_calls(grammar, form, any);
    return true;
}

static lks_rule thought_rule(lks_grammar *grammar, const lks_reply_form *form) {
    const lks_syntax *syntax = form->syntax;
    if (!syntax || form->thought == LKS_THOUGHT_OVER ||
        (form->thought == LKS_THOUGHT_POSSIBLE && !syntax->is_said_to_think))
        return LKS_EMPTY;
    lks_rule rest = lks_both(grammar, lks_text_without(grammar, syntax->think_end), WORD(syntax->think_end));
    return form->thought == LKS_THOUGHT_BEGUN
               ? rest
               : lks_maybe(grammar, lks_both(grammar, WORD(syntax->think), rest));
}

bool lks_constrain_reply(lks_grammar *grammar, const lks_reply_form *form, lks_demands demands,
                         bool *is_tools_fault, lks_error *err) {
    lks_rule calls = LKS_NEVER, answer = LKS_NEVER, blank = lks_blank(grammar);
    *is_tools_fault = true;
    if (form->tools && !calls_rule(grammar, form, demands.tool, &calls, err))
        return false;
    *is_tools_fault = demands.must_call || !demands.schema;
    bool is_any_object = json_is_null(demands.schema);
    if (!*is_tools_fault && !lks_schema_rule(grammar, is_any_object ? NULL : demands.schema,
                                             is_any_object ? LKS_JSON_OBJECT : LKS_ANY_JSON, &answer, err))
        return false;
    lks_rule body = lks_both(grammar, blank, lks_either(grammar, answer, calls));
    if (!demands.must_call && !demands.schema)
        body = lks_both(grammar, lks_text_without(grammar, form->syntax->calls), lks_maybe(grammar, calls));
    return lks_grammar_finish(grammar, lks_both(grammar, thought_rule(grammar, form), body), err);
}
