#include "daemon/text/grammar/types.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MOST_VISITS 256
#define VALUES_A_VISIT 16
#define MOST_COMPARISONS 1000000
#define MOST_HOPS 8

unsigned lks_type_of(const json_t *value) {
    if (json_is_number(value))
        return json_number_value(value) == floor(json_number_value(value)) ? LKS_JSON_INTEGER
                                                                           : LKS_JSON_FRACTION;
    return json_is_string(value)    ? LKS_JSON_STRING
           : json_is_boolean(value) ? LKS_JSON_BOOLEAN
           : json_is_array(value)   ? LKS_JSON_ARRAY
           : json_is_object(value)  ? LKS_JSON_OBJECT
                                    : LKS_JSON_NULL;
}

static unsigned named_type(const json_t *name) {
    static const char *const names[] = {"null", "boolean", "integer", "number", "string", "array", "object"};
    for (unsigned i = 0; i < LKS_COUNT(names); i++)
        if (lks_is_text(name, names[i]))
            return 1u << i | (1u << i == LKS_JSON_FRACTION ? LKS_JSON_INTEGER : 0);
    return 0;
}

unsigned lks_named_types(const json_t *type) {
    unsigned types = type ? named_type(type) : LKS_ANY_JSON;
    for (size_t i = 0; i < json_array_size(type) && i < MOST_VISITS; i++) {
        if (named_type(json_array_get(type, i)) == 0)
            return 0;
        types |= named_type(json_array_get(type, i));
    }
    return types;
}

/* Reads a pointer's next name, undoing first the URI's escapes and then the pointer's. */
static const char *take_name(const char *at, char *name, size_t room) {
    size_t size = 0;
    for (; *at && *at != '/' && size + 1 < room; at++) {
        char letter = *at;
        if (letter == '%' && isxdigit((unsigned char)at[1]) && isxdigit((unsigned char)at[2])) {
            letter = (char)strtoul((const char[]){at[1], at[2], '\0'}, NULL, 16);
            at += 2;
        } else if (letter == '~' && (at[1] == '0' || at[1] == '1')) {
            letter = *++at == '0' ? '~' : '/';
        }
        name[size++] = letter;
    }
    name[size] = '\0';
    return at;
}

const json_t *lks_follow_reference(const json_t *root, const char *reference) {
    if (*reference++ != '#')
        return NULL;
    while (root && *reference == '/') {
        char name[512], *end = NULL;
        reference = take_name(reference + 1, name, sizeof name);
        size_t index = strtoul(name, &end, 10);
        root = json_is_array(root) && end > name && !*end ? json_array_get(root, index)
                                                          : json_object_get(root, name);
    }
    return *reference ? NULL : root;
}

static unsigned find_types(const json_t *root, const json_t *schema, unsigned *visits);

static unsigned types_of_any(const json_t *root, const json_t *list, bool has_values, unsigned *visits) {
    unsigned types = 0;
    size_t cost = json_array_size(list) / (has_values ? VALUES_A_VISIT : 1);
    if (json_array_size(list) == 0 || *visits + cost > MOST_VISITS)
        return LKS_ANY_JSON;
    *visits += has_values ? (unsigned)cost : 0;
    for (size_t i = 0; i < json_array_size(list); i++)
        types |= has_values ? lks_type_of(json_array_get(list, i))
                            : find_types(root, json_array_get(list, i), visits);
    return types;
}

static unsigned find_types(const json_t *root, const json_t *schema, unsigned *visits) {
    if (!schema || ++*visits > MOST_VISITS || !json_is_object(schema))
        return LKS_ANY_JSON;
    const json_t *constant = json_object_get(schema, "const"), *all = lks_field(schema, "allOf");
    unsigned named = lks_named_types(lks_field(schema, "type")), types = named ? named : LKS_ANY_JSON;
    types &= constant ? lks_type_of(constant) : LKS_ANY_JSON;
    types &= types_of_any(root, lks_field(schema, "enum"), true, visits);
    types &= types_of_any(root, lks_field(schema, "anyOf"), false, visits);
    types &= types_of_any(root, lks_field(schema, "oneOf"), false, visits);
    for (size_t i = 0; i < json_array_size(all) && *visits < MOST_VISITS; i++)
        types &= find_types(root, json_array_get(all, i), visits);
    return types &
           find_types(root, lks_follow_reference(root, lks_text_of(lks_field(schema, "$ref"))), visits);
}

unsigned lks_possible_types(const json_t *root, const json_t *schema) {
    return find_types(root, schema, &(unsigned){0});
}

/* The first schema along a chain of references that has the keyword. */
static const json_t *holder_of(const json_t *root, const json_t *schema, const char *keyword) {
    for (unsigned hops = 0; schema && !json_object_get(schema, keyword) && hops < MOST_HOPS; hops++)
        schema = lks_follow_reference(root, lks_text_of(lks_field(schema, "$ref")));
    return schema;
}

static json_t *keyword_of(const json_t *root, const json_t *schema, const char *keyword) {
    return json_object_get(holder_of(root, schema, keyword), keyword);
}

unsigned lks_property_types(const json_t *root, const char *name) {
    return lks_possible_types(root, json_object_get(keyword_of(root, root, "properties"), name));
}

bool lks_values_equal(const json_t *a, const json_t *b) {
    if (json_is_number(a) && json_is_number(b) && json_typeof(a) != json_typeof(b))
        return json_number_value(a) == json_number_value(b);
    return json_equal(a, b);
}

bool lks_list_holds(const json_t *list, const json_t *value) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (lks_values_equal(json_array_get(list, i), value))
            return true;
    return false;
}

/* Numbers within arrays and objects may be spelled apart, so those are never ruled out. */
static bool rules_out(lks_choice_context *context, const json_t *schema, const json_t *value) {
    const json_t *constant = keyword_of(context->root, schema, "const"),
                 *listed = keyword_of(context->root, schema, "enum");
    context->work += 10 + json_array_size(listed);
    if (lks_type_of(value) & (LKS_JSON_ARRAY | LKS_JSON_OBJECT) || context->work > MOST_COMPARISONS)
        return false;
    return (constant && !lks_values_equal(constant, value)) ||
           (json_is_array(listed) && !lks_list_holds(listed, value));
}

static bool values_exclude(lks_choice_context *context, const json_t *a, const json_t *b) {
    const json_t *constant = keyword_of(context->root, a, "const"),
                 *listed = keyword_of(context->root, a, "enum");
    bool excludes = json_array_size(listed) > 0;
    for (size_t i = 0; excludes && i < json_array_size(listed); i++)
        excludes = rules_out(context, b, json_array_get(listed, i));
    return excludes || (constant && rules_out(context, b, constant));
}

/* `b` forbids the property, or gives it other values than `a`. */
static bool property_excludes(lks_choice_context *context, const json_t *a, const json_t *b,
                              const char *name) {
    const json_t *holder = holder_of(context->root, b, "properties"),
                 *other = json_object_get(lks_field(holder, "properties"), name);
    context->work += 10;
    return other ? values_exclude(context, json_object_get(keyword_of(context->root, a, "properties"), name),
                                  other)
                 : json_is_false(lks_field(holder, "additionalProperties"));
}

static bool objects_exclude(lks_choice_context *context, const json_t *a, const json_t *b) {
    const json_t *required = keyword_of(context->root, a, "required");
    for (size_t i = 0; i < json_array_size(required) && context->work <= MOST_COMPARISONS; i++)
        if (property_excludes(context, a, b, lks_text_of(json_array_get(required, i))))
            return true;
    return context->tag && property_excludes(context, a, b, context->tag);
}

bool lks_schemas_exclude(lks_choice_context *context, const json_t *a, const json_t *b) {
    unsigned visits[2] = {0};
    unsigned shared =
        context->types & find_types(context->root, a, &visits[0]) & find_types(context->root, b, &visits[1]);
    context->work += (size_t)VALUES_A_VISIT * (visits[0] + visits[1]);
    return shared == 0 || values_exclude(context, a, b) ||
           (shared == LKS_JSON_OBJECT && (objects_exclude(context, a, b) || objects_exclude(context, b, a)));
}
