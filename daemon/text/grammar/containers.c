/* Arrays and objects. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/text/grammar/compiler.h"
#include "daemon/text/json_write.h"

#define MOST_PROPERTIES 1000

static uint32_t fewer(uint32_t count, uint32_t by) {
    return count == LKS_UNBOUNDED ? count : count - MIN(count, by);
}

static lks_rule enclosed(lks_compiler *compiler, const char *brackets, lks_rule contents, bool may_be_empty) {
    lks_grammar *grammar = compiler->grammar;
    lks_rule spaced = LKS_CHAIN(grammar, compiler->blank, contents, compiler->blank);
    return LKS_CHAIN(grammar, lks_literal(grammar, brackets, 1),
                     may_be_empty ? lks_maybe(grammar, spaced) : spaced,
                     lks_literal(grammar, brackets + 1, 1));
}

/* ---- Arrays ---- */

/* Before 2020, `items` could be the list, and additionalItems came after it. */
static const json_t *leading_items(const json_t *schema) {
    return lks_field(schema, json_is_array(lks_field(schema, "items")) ? "items" : "prefixItems");
}

static lks_rule compile_item(lks_compiler *compiler, const lks_terms *array, size_t index) {
    lks_terms item = {.count = 0};
    for (size_t i = 0; i < array->count; i++) {
        const json_t *schema = array->schemas[i], *own = json_array_get(leading_items(schema), index);
        const char *rest = json_is_array(lks_field(schema, "items")) ? "additionalItems" : "items";
        lks_add_term(compiler, &item, own ? own : lks_field(schema, rest));
    }
    return lks_compile(compiler, &item, LKS_ANY_JSON, LKS_AS_JSON);
}

lks_rule lks_compile_array(lks_compiler *compiler, const lks_terms *terms) {
    lks_grammar *grammar = compiler->grammar;
    uint32_t least = lks_least_count(terms, "minItems"), most = lks_most_count(terms, "maxItems"),
             n_leading = 1;
    for (size_t i = 0; i < terms->count; i++) {
        n_leading = MAX(n_leading, (uint32_t)json_array_size(leading_items(terms->schemas[i])));
        if (most > 1 && json_is_true(lks_field(terms->schemas[i], "uniqueItems")))
            return lks_cannot_enforce(compiler, "keyword \"%s\"", "uniqueItems");
    }
    if (least > most || most == 0)
        return least > most ? LKS_NEVER : lks_word(grammar, "[]");
    n_leading = MIN(n_leading, most);
    lks_rule later = lks_both(grammar, compiler->comma, compile_item(compiler, terms, n_leading));
    later = lks_repeat(grammar, later, fewer(least, n_leading), fewer(most, n_leading));
    for (uint32_t index = n_leading - 1; index > 0 && lks_spend(compiler, 1); index--) {
        later = LKS_CHAIN(grammar, compiler->comma, compile_item(compiler, terms, index), later);
        later = index < least ? later : lks_maybe(grammar, later);
    }
    return enclosed(compiler, "[]", lks_both(grammar, compile_item(compiler, terms, 0), later), least == 0);
}

/* ---- Objects ---- */

/* With no name, those of a property that no term lists. */
static lks_terms property_terms(lks_compiler *compiler, const lks_terms *object, const char *name) {
    lks_terms property = {.count = 0};
    for (size_t i = 0; i < object->count; i++) {
        const json_t *own = name ? json_object_get(lks_field(object->schemas[i], "properties"), name) : NULL;
        lks_add_term(compiler, &property, own ? own : lks_field(object->schemas[i], "additionalProperties"));
    }
    return property;
}

static lks_rule json_member(lks_compiler *compiler, lks_rule key, const lks_terms *value) {
    return LKS_CHAIN(compiler->grammar, key, lks_word(compiler->grammar, ":"), compiler->blank,
                     lks_compile(compiler, value, LKS_ANY_JSON, LKS_AS_JSON));
}

static lks_rule compile_property(lks_compiler *compiler, const lks_terms *object, const char *name,
                                 lks_value_form form) {
    const lks_terms value = property_terms(compiler, object, name);
    if (form == LKS_AS_PARAMETERS) {
        if (strpbrk(name, "\"<>\n") || strlen(name) > 200)
            return lks_cannot_enforce(compiler, "parameter \"%.60s\", whose name no tag can hold,", name);
        lks_value_rules rules = {lks_compile(compiler, &value, LKS_JSON_STRING, LKS_AS_TEXT),
                                 lks_compile(compiler, &value, LKS_ANY_JSON, LKS_AS_JSON),
                                 lks_compile(compiler, &value, LKS_JSON_NULL, LKS_AS_JSON)};
        return compiler->parameters->parameter(compiler->parameters->context, name, rules);
    }
    lks_buffer key = {0};
    lks_write_text(&key, name);
    lks_rule rule = key.failed
                        ? lks_lack_memory(compiler)
                        : json_member(compiler, lks_literal(compiler->grammar, key.data, key.size), &value);
    lks_buffer_free(&key);
    return rule;
}

/* Maps each name to whether it is required, in the schema's order. */
static json_t *list_properties(lks_compiler *compiler, const lks_terms *terms, size_t *n_required) {
    json_t *names = json_object();
    bool ok = names != NULL;
    for (size_t i = 0; i < terms->count; i++) {
        json_t *properties = lks_field(terms->schemas[i], "properties");
        for (void *at = json_object_iter(properties); at && lks_spend(compiler, 1);
             at = json_object_iter_next(properties, at))
            ok &= json_object_set(names, json_object_iter_key(at), json_false()) == 0;
    }
    for (size_t i = 0; i < terms->count; i++) {
        const json_t *required = lks_field(terms->schemas[i], "required");
        for (size_t n = 0; n < json_array_size(required) && lks_spend(compiler, 1); n++) {
            const json_t *name = json_array_get(required, n);
            if (!lks_is_text(name, lks_text_of(name)))
                (void)lks_give_up(compiler, LKS_EINVAL, "the schema's \"required\" must list names");
            *n_required += !json_is_true(json_object_get(names, lks_text_of(name)));
            ok &= json_object_set(names, lks_text_of(name), json_true()) == 0;
        }
    }
    if (!ok)
        (void)lks_lack_memory(compiler);
    return names;
}

static lks_rule compile_listed_properties(lks_compiler *compiler, const lks_terms *terms, json_t *names,
                                          bool may_be_empty, lks_value_form form) {
    lks_grammar *grammar = compiler->grammar;
    const char **order = calloc(json_object_size(names) + 1, sizeof *order);
    if (!order)
        return lks_lack_memory(compiler);
    size_t count = 0;
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at))
        order[count++] = json_object_iter_key(at);
    /* The properties from here on: as the first that are written, and after others. */
    lks_rule first = LKS_NEVER, later = LKS_EMPTY;
    while (count-- > 0) {
        lks_rule member = compile_property(compiler, terms, order[count], form);
        lks_rule joined = lks_both(grammar, form == LKS_AS_JSON ? compiler->comma : LKS_EMPTY, member);
        bool is_required = json_is_true(json_object_get(names, order[count]));
        first = lks_either(grammar, lks_both(grammar, member, later), is_required ? LKS_NEVER : first);
        later = lks_both(grammar, is_required ? joined : lks_maybe(grammar, joined), later);
    }
    free((void *)order);
    if (form == LKS_AS_JSON)
        return enclosed(compiler, "{}", first, may_be_empty);
    return may_be_empty ? lks_maybe(grammar, first) : first;
}

static lks_rule compile_map(lks_compiler *compiler, const lks_terms *terms, uint32_t least, uint32_t most) {
    lks_grammar *grammar = compiler->grammar;
    lks_terms key = {.count = 0}, value = property_terms(compiler, terms, NULL);
    for (size_t i = 0; i < terms->count; i++)
        lks_add_term(compiler, &key, lks_field(terms->schemas[i], "propertyNames"));
    lks_rule member =
        json_member(compiler, lks_compile(compiler, &key, LKS_JSON_STRING, LKS_AS_JSON), &value);
    lks_rule later = lks_repeat(grammar, lks_both(grammar, compiler->comma, member), 0, fewer(most, 1));
    return enclosed(compiler, "{}", most > 0 ? lks_both(grammar, member, later) : LKS_NEVER, least == 0);
}

static bool limits_names(const lks_terms *terms) {
    for (size_t i = 0; i < terms->count; i++) {
        const json_t *names = lks_field(terms->schemas[i], "propertyNames");
        if (json_is_false(names) || json_object_size(names) > lks_is_text(lks_field(names, "type"), "string"))
            return true;
    }
    return false;
}

/* A key could be written twice, so only a required one is sure to add to the count. */
lks_rule lks_compile_object(lks_compiler *compiler, const lks_terms *terms, lks_value_form form) {
    size_t n_required = 0;
    json_t *names = list_properties(compiler, terms, &n_required);
    uint32_t least = lks_least_count(terms, "minProperties"), most = lks_most_count(terms, "maxProperties");
    const json_t *others = lks_find_keyword(terms, "additionalProperties");
    bool is_map = form == LKS_AS_JSON && json_object_size(names) == 0 &&
                  (others || !lks_find_keyword(terms, "properties"));
    lks_rule rule;
    if (least > MAX(n_required, 1))
        rule = lks_cannot_enforce(compiler, "\"%s\", which is above the count of required properties,",
                                  "minProperties");
    else if (is_map)
        rule = compile_map(compiler, terms, least, most);
    else if (most < json_object_size(names) || limits_names(terms))
        rule = lks_cannot_enforce(compiler, "\"%s\" beside listed properties",
                                  limits_names(terms) ? "propertyNames" : "maxProperties");
    else if (json_object_size(names) > MOST_PROPERTIES)
        rule = lks_cannot_enforce(compiler, "object of over %d properties", MOST_PROPERTIES);
    else
        rule = compile_listed_properties(compiler, terms, names, n_required == 0 && least == 0, form);
    json_decref(names);
    return rule;
}
