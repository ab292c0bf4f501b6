/* Compiles terms: first their alternatives, and then each type that they all allow. */
#include <stdio.h>

#include "daemon/text/grammar/compiler.h"

#define MOST_DEPTH 128

/* OpenAPI's discriminator, which Pydantic writes, names the property that tells the branches apart. It is
 * made a required one. */
static bool settle_one_of(lks_compiler *compiler, lks_terms *terms, const json_t *schema, unsigned types) {
    const json_t *branches = lks_field(schema, "oneOf");
    json_t *tag = lks_field(lks_field(schema, "discriminator"), "propertyName");
    for (size_t a = 0; a < json_array_size(branches); a++) {
        for (size_t b = 0; b < a; b++) {
            lks_choice_context context = {compiler->root, types, json_string_value(tag), 4};
            bool excludes =
                lks_schemas_exclude(&context, json_array_get(branches, a), json_array_get(branches, b));
            if (!lks_spend(compiler, context.work / 4) || !excludes)
                return false;
        }
    }
    if (branches && json_is_string(tag)) {
        char key[32]; /* The same term each time, or recursion would not end. */
        snprintf(key, sizeof key, "tag %p", (const void *)schema);
        if (!json_object_get(compiler->compiled, key) &&
            json_object_set_new(compiler->compiled, key, json_pack("{s[O]}", "required", tag)) != 0)
            return lks_lack_memory(compiler);
        lks_add_term(compiler, terms, json_object_get(compiler->compiled, key));
    }
    return true;
}

static lks_rule compile_branches(lks_compiler *compiler, const lks_terms *terms, const json_t *branches,
                                 unsigned types, lks_value_form form) {
    lks_rule rule = LKS_NEVER;
    for (size_t i = 0; i < json_array_size(branches) && lks_spend(compiler, 1); i++) {
        lks_terms with_branch = *terms;
        lks_add_term(compiler, &with_branch, json_array_get(branches, i));
        rule = lks_either(compiler->grammar, rule, lks_compile(compiler, &with_branch, types, form));
    }
    return rule;
}

static lks_rule compile_types(lks_compiler *compiler, const lks_terms *terms, unsigned types,
                              lks_value_form form) {
    lks_grammar *grammar = compiler->grammar;
    lks_rule rule = types & LKS_JSON_NULL ? lks_word(grammar, "null") : LKS_NEVER;
    if (types & LKS_JSON_BOOLEAN)
        rule = lks_either(grammar, rule,
                          lks_either(grammar, lks_word(grammar, "true"), lks_word(grammar, "false")));
    if (types & LKS_JSON_INTEGER)
        rule = lks_either(grammar, rule, lks_compile_number(compiler, terms, types & LKS_JSON_FRACTION));
    if (types & LKS_JSON_STRING)
        rule = lks_either(grammar, rule, lks_compile_string(compiler, terms, form));
    if (types & LKS_JSON_ARRAY)
        rule = lks_either(grammar, rule, lks_compile_array(compiler, terms));
    if (types & LKS_JSON_OBJECT)
        rule = lks_either(grammar, rule, lks_compile_object(compiler, terms, form));
    return rule;
}

static lks_rule compile_anew(lks_compiler *compiler, lks_terms terms, unsigned types, lks_value_form form) {
    static const char *const choices[] = {"anyOf", "oneOf"};
    bool is_listed = false;
    for (size_t i = 0; i < terms.count; i++) {
        types &= lks_named_types(lks_field(terms.schemas[i], "type"));
        is_listed |= lks_field(terms.schemas[i], "enum") || json_object_get(terms.schemas[i], "const");
        while (types != 0 && terms.n_decided[i] < LKS_COUNT(choices)) {
            const json_t *branches = lks_field(terms.schemas[i], choices[terms.n_decided[i]++]);
            if (terms.n_decided[i] == LKS_COUNT(choices) &&
                !settle_one_of(compiler, &terms, terms.schemas[i], types))
                return lks_cannot_enforce(compiler, "%s", "oneOf, whose branches may overlap (use anyOf),");
            if (branches)
                return compile_branches(compiler, &terms, branches, types, form);
        }
    }
    return (is_listed ? lks_compile_listed : compile_types)(compiler, &terms, types, form);
}

lks_rule lks_compile(lks_compiler *compiler, const lks_terms *terms, unsigned types, lks_value_form form) {
    if (terms->is_impossible || !lks_spend(compiler, 10))
        return LKS_NEVER;
    char key[24 * (LKS_MOST_TERMS + 1)];
    int size = snprintf(key, sizeof key, "%u %d", types, form);
    for (size_t i = 0; i < terms->count; i++)
        size += snprintf(key + size, sizeof key - (size_t)size, " %p %u", (const void *)terms->schemas[i],
                         terms->n_decided[i]);
    const json_t *known = json_object_get(compiler->compiled, key);
    if (known)
        return (lks_rule)json_integer_value(known);
    if (compiler->depth == MOST_DEPTH)
        return lks_cannot_enforce(compiler, "depth of over %d", MOST_DEPTH);
    lks_rule rule = lks_declare(compiler->grammar);
    if (json_object_set_new(compiler->compiled, key, json_integer(rule)) != 0)
        return lks_lack_memory(compiler);
    compiler->depth++;
    lks_define(compiler->grammar, rule, compile_anew(compiler, *terms, types, form));
    compiler->depth--;
    return rule;
}

static bool compile_root(lks_compiler compiler, unsigned types, lks_rule *rule, lks_error *err) {
    lks_grammar *grammar = compiler.grammar;
    lks_terms terms = {.count = 0};
    compiler.compiled = json_object();
    compiler.blank = lks_blank(grammar);
    compiler.comma = lks_both(grammar, lks_word(grammar, ","), compiler.blank);
    lks_add_term(&compiler, &terms, compiler.root);
    *rule = lks_compile(&compiler, &terms, types, compiler.parameters ? LKS_AS_PARAMETERS : LKS_AS_JSON);
    json_decref(compiler.compiled);
    return lks_spend(&compiler, 0) || lks_fail(err, compiler.error.code, "%s", compiler.error.text);
}

bool lks_schema_rule(lks_grammar *grammar, const json_t *schema, unsigned types, lks_rule *rule,
                     lks_error *err) {
    return compile_root((lks_compiler){.grammar = grammar, .root = schema}, types, rule, err);
}

bool lks_parameters_rule(lks_grammar *grammar, const json_t *schema, const lks_parameter_form *form,
                         lks_rule *rule, lks_error *err) {
    return compile_root((lks_compiler){.grammar = grammar, .root = schema, .parameters = form},
                        LKS_JSON_OBJECT, rule, err);
}
