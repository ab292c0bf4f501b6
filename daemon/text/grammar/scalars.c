/* Numbers, strings, and the values of enum and const. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/text/grammar/compiler.h"
#include "daemon/text/grammar/formats.h"
#include "daemon/text/grammar/numbers.h"
#include "daemon/text/grammar/pattern.h"
#include "daemon/text/json_write.h"

#define BYTES_A_VALUE 16
#define BYTES_A_UNIT_OF_WORK 256

/* ---- Numbers ---- */

/* The tightest bound that is itself allowed. `inward` is the infinity at the other end. */
static double find_bound(const lks_terms *terms, const char *inclusive, const char *exclusive,
                         double inward) {
    double (*tighter)(double, double) = inward > 0 ? fmax : fmin;
    double bound = -inward;
    for (size_t i = 0; i < terms->count; i++) {
        const json_t *closed = lks_field(terms->schemas[i], inclusive),
                     *open = lks_field(terms->schemas[i], exclusive);
        open = json_is_true(open) ? closed : open; /* as in draft 4 */
        if (json_is_number(closed))
            bound = tighter(bound, json_number_value(closed));
        if (json_is_number(open))
            bound = tighter(bound, nextafter(json_number_value(open), inward));
    }
    return bound;
}

static double least_number(const lks_terms *terms) {
    return find_bound(terms, "minimum", "exclusiveMinimum", INFINITY);
}

static double most_number(const lks_terms *terms) {
    return find_bound(terms, "maximum", "exclusiveMaximum", -INFINITY);
}

lks_rule lks_compile_number(lks_compiler *compiler, const lks_terms *terms, bool has_fraction) {
    for (size_t i = 0; i < terms->count; i++) {
        const json_t *step = lks_field(terms->schemas[i], "multipleOf");
        if (step && json_number_value(step) != 1)
            return lks_cannot_enforce(compiler, "keyword \"%s\"", "multipleOf");
        has_fraction &= !step;
    }
    return lks_number(compiler->grammar, least_number(terms), most_number(terms), has_fraction);
}

/* ---- Strings ---- */

static lks_spelling spelling_of(const lks_compiler *compiler, lks_value_form form) {
    if (form != LKS_AS_TEXT)
        return LKS_SPELL_JSON;
    return strchr(compiler->parameters->ending, '\xFF') ? LKS_SPELL_BARE : LKS_SPELL_NO_TAGS;
}

/* The one pattern that the terms have, or NULL. Beside a pattern, a format only describes it. */
static const char *find_pattern(lks_compiler *compiler, const lks_terms *terms) {
    const bool is_format = !lks_find_keyword(terms, "pattern");
    const char *keyword = is_format ? "format" : "pattern", *found = NULL;
    for (size_t i = 0; i < terms->count; i++) {
        const json_t *given = lks_field(terms->schemas[i], keyword);
        const char *pattern = is_format ? lks_format_pattern(lks_text_of(given)) : json_string_value(given);
        if (given && (!pattern || strlen(lks_text_of(given)) != json_string_length(given)))
            (void)lks_cannot_enforce(compiler, "%s \"%.60s\"", keyword, lks_text_of(given));
        else if (pattern && found && strcmp(pattern, found) != 0)
            (void)lks_cannot_enforce(compiler, "use of more than one %s for a string", keyword);
        found = pattern && pattern[0] ? pattern : found;
    }
    return found;
}

/* The first characters may hold a '<', but not so that it could start a closing tag. */
static lks_rule text_of_at_least(lks_compiler *compiler, uint32_t least) {
    lks_grammar *grammar = compiler->grammar;
    lks_rule not_slash = lks_either(grammar, lks_characters(grammar, 0, '/' - 1, LKS_SPELL_NO_TAGS),
                                    lks_characters(grammar, '/' + 1, LKS_LAST_CHARACTER, LKS_SPELL_NO_TAGS));
    lks_rule some = lks_either(grammar, lks_any_text(grammar, 1, 1, LKS_SPELL_NO_TAGS),
                               lks_both(grammar, lks_word(grammar, "<"), not_slash));
    return lks_both(grammar, lks_repeat(grammar, some, least, least),
                    lks_text_without(grammar, compiler->parameters->ending));
}

static lks_rule compile_contents(lks_compiler *compiler, const lks_terms *terms, lks_value_form form) {
    lks_regex pattern = {find_pattern(compiler, terms), spelling_of(compiler, form),
                         lks_least_count(terms, "minLength"), lks_most_count(terms, "maxLength")};
    if (pattern.text) {
        const char *flaw = NULL;
        if (!lks_spend(compiler, 40 * strlen(pattern.text)))
            return LKS_NEVER;
        lks_rule rule = lks_regex_rule(compiler->grammar, pattern, &flaw);
        return flaw ? lks_cannot_enforce(compiler, "pattern or format \"%.100s\", with %s,", pattern.text,
                                         flaw)
                    : rule;
    }
    if (pattern.spelling == LKS_SPELL_NO_TAGS && pattern.least > 0 && pattern.most == LKS_UNBOUNDED)
        return text_of_at_least(compiler, pattern.least);
    if (pattern.least > 0 || pattern.most != LKS_UNBOUNDED)
        return lks_any_text(compiler->grammar, pattern.least, pattern.most, pattern.spelling);
    if (form == LKS_AS_TEXT)
        return lks_text_without(compiler->grammar, compiler->parameters->ending);
    if (compiler->any_string == LKS_NEVER)
        compiler->any_string = lks_any_text(compiler->grammar, 0, LKS_UNBOUNDED, LKS_SPELL_JSON);
    return compiler->any_string;
}

lks_rule lks_compile_string(lks_compiler *compiler, const lks_terms *terms, lks_value_form form) {
    lks_rule quote = form == LKS_AS_TEXT ? LKS_EMPTY : lks_word(compiler->grammar, "\"");
    return LKS_CHAIN(compiler->grammar, quote, compile_contents(compiler, terms, form), quote);
}

/* ---- Listed values ---- */

static void refuse_beside_list(lks_compiler *compiler, const lks_terms *terms, unsigned type) {
    static const struct {
        const char *name;
        unsigned types;
    } unchecked[] = {
        {"pattern", LKS_JSON_STRING},       {"multipleOf", LKS_JSON_INTEGER | LKS_JSON_FRACTION},
        {"items", LKS_JSON_ARRAY},          {"prefixItems", LKS_JSON_ARRAY},
        {"minItems", LKS_JSON_ARRAY},       {"maxItems", LKS_JSON_ARRAY},
        {"uniqueItems", LKS_JSON_ARRAY},    {"properties", LKS_JSON_OBJECT},
        {"required", LKS_JSON_OBJECT},      {"additionalProperties", LKS_JSON_OBJECT},
        {"propertyNames", LKS_JSON_OBJECT}, {"minProperties", LKS_JSON_OBJECT},
        {"maxProperties", LKS_JSON_OBJECT},
    };
    for (size_t i = 0; i < LKS_COUNT(unchecked); i++)
        if (unchecked[i].types & type && lks_find_keyword(terms, unchecked[i].name))
            (void)lks_cannot_enforce(compiler, "\"%s\" beside enum or const", unchecked[i].name);
}

static size_t count_characters(const json_t *string) {
    size_t count = 0;
    for (size_t i = 0; i < json_string_length(string); i++)
        count += (json_string_value(string)[i] & 0xC0) != 0x80;
    return count;
}

/* About the bytes that it takes to compare the value, or to write it. */
static size_t measure_value(const json_t *value) {
    json_t *object = (json_t *)value; /* jansson's iterators only read, but are not const */
    size_t bytes = BYTES_A_VALUE + json_string_length(value);
    for (size_t i = 0; i < json_array_size(value); i++)
        bytes += measure_value(json_array_get(value, i));
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at))
        bytes += strlen(json_object_iter_key(at)) + measure_value(json_object_iter_value(at));
    return bytes;
}

/* `source` is the list that the value came from, if any. */
static bool meets_terms(lks_compiler *compiler, const lks_terms *terms, const json_t *value,
                        const json_t *source) {
    /* References can bring one long value here again and again. */
    const size_t length_cost = measure_value(value) / BYTES_A_UNIT_OF_WORK;
    if (!lks_spend(compiler, length_cost * terms->count))
        return false;
    for (size_t i = 0; i < terms->count; i++) {
        const json_t *constant = json_object_get(terms->schemas[i], "const"),
                     *list = lks_field(terms->schemas[i], "enum");
        if ((constant && !lks_values_equal(constant, value)) ||
            (list && list != source &&
             !(lks_spend(compiler, json_array_size(list) * (1 + length_cost)) &&
               lks_list_holds(list, value))))
            return false;
    }
    refuse_beside_list(compiler, terms, lks_type_of(value));
    if (json_is_number(value))
        return json_number_value(value) >= least_number(terms) &&
               json_number_value(value) <= most_number(terms);
    return !json_is_string(value) || (count_characters(value) >= lks_least_count(terms, "minLength") &&
                                      count_characters(value) <= lks_most_count(terms, "maxLength"));
}

/* A model that means 0.1 does not write jansson's 0.10000000000000001. */
static void write_value(lks_buffer *out, const json_t *value) {
    for (int digits = 15; json_is_real(value) && digits <= 17; digits++) {
        lks_buffer_truncate(out, 0);
        if (!lks_buffer_printf(out, "%.*g", digits, json_real_value(value)) ||
            strtod(out->data, NULL) == json_real_value(value))
            return;
    }
    lks_write_json(out, value);
}

lks_rule lks_compile_listed(lks_compiler *compiler, const lks_terms *terms, unsigned types,
                            lks_value_form form) {
    const json_t *list = lks_find_keyword(terms, "enum"), *constant = NULL;
    for (size_t i = 0; i < terms->count && !constant; i++)
        constant = json_object_get(terms->schemas[i], "const");
    if (form == LKS_AS_PARAMETERS)
        return lks_cannot_enforce(compiler, "%s for all of a call's arguments", "enum or const");
    size_t n_values = constant ? 1 : json_array_size(list), count = 0;
    lks_buffer *texts = lks_spend(compiler, 10 * n_values) ? calloc(n_values + 1, sizeof *texts) : NULL;
    bool has_memory = texts != NULL;
    for (size_t i = 0; texts && i < n_values && lks_spend(compiler, 0); i++) {
        const json_t *value = constant ? constant : json_array_get(list, i);
        if (!(lks_type_of(value) & types) || !meets_terms(compiler, terms, value, constant ? NULL : list))
            continue;
        if (form == LKS_AS_JSON)
            write_value(&texts[count++], value);
        else if (!strstr(lks_text_of(value), compiler->parameters->ending))
            lks_buffer_append(&texts[count++], json_string_value(value), json_string_length(value));
        has_memory &= count == 0 || !texts[count - 1].failed;
    }
    lks_rule rule = has_memory ? lks_one_of(compiler->grammar, texts, count) : lks_lack_memory(compiler);
    while (count > 0)
        lks_buffer_free(&texts[--count]);
    free(texts);
    return rule;
}
