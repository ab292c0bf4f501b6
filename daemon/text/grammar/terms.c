/* Checks a schema's keywords, and gathers the schemas that apply to one value. */
#include <math.h>
#include <sys/param.h>

#include "daemon/text/grammar/compiler.h"

#define MOST_WORK 2000000
#define NUMBERS (LKS_JSON_INTEGER | LKS_JSON_FRACTION)
#define SCHEMAS (LKS_JSON_OBJECT | LKS_JSON_BOOLEAN)

/* With the types that each may have. None: it is never enforced. Other keywords only describe. */
static const struct {
    const char *name;
    unsigned types;
} keywords[] = {
    {"$ref", LKS_JSON_STRING},
    {"allOf", LKS_JSON_ARRAY},
    {"anyOf", LKS_JSON_ARRAY},
    {"oneOf", LKS_JSON_ARRAY},
    {"enum", LKS_JSON_ARRAY},
    {"minimum", NUMBERS},
    {"maximum", NUMBERS},
    {"multipleOf", NUMBERS},
    {"exclusiveMinimum", NUMBERS | LKS_JSON_BOOLEAN},
    {"exclusiveMaximum", NUMBERS | LKS_JSON_BOOLEAN},
    {"minLength", LKS_JSON_INTEGER},
    {"maxLength", LKS_JSON_INTEGER},
    {"pattern", LKS_JSON_STRING},
    {"format", LKS_JSON_STRING},
    {"items", SCHEMAS | LKS_JSON_ARRAY},
    {"prefixItems", LKS_JSON_ARRAY},
    {"minItems", LKS_JSON_INTEGER},
    {"maxItems", LKS_JSON_INTEGER},
    {"uniqueItems", LKS_JSON_BOOLEAN},
    {"properties", LKS_JSON_OBJECT},
    {"required", LKS_JSON_ARRAY},
    {"additionalProperties", SCHEMAS},
    {"minProperties", LKS_JSON_INTEGER},
    {"maxProperties", LKS_JSON_INTEGER},
    {"not", 0},
    {"if", 0},
    {"contains", 0},
    {"patternProperties", 0},
    {"dependencies", 0},
    {"dependentRequired", 0},
    {"dependentSchemas", 0},
    {"unevaluatedItems", 0},
    {"unevaluatedProperties", 0},
    {"$dynamicRef", 0},
    {"$recursiveRef", 0},
};

bool lks_spend(lks_compiler *compiler, size_t work) {
    compiler->grammar->work += work;
    if (compiler->grammar->work > MOST_WORK || compiler->grammar->is_full)
        (void)lks_give_up(compiler, LKS_EUNSUPPORTED, "the schema is too large to enforce");
    return compiler->error.code == LKS_OK;
}

static void check_keywords(lks_compiler *compiler, const json_t *schema) {
    for (size_t i = 0; i < LKS_COUNT(keywords); i++) {
        const json_t *value = lks_field(schema, keywords[i].name);
        bool is_negative_count = keywords[i].types == LKS_JSON_INTEGER && json_number_value(value) < 0;
        if (value && keywords[i].types == 0)
            (void)lks_cannot_enforce(compiler, "keyword \"%s\"", keywords[i].name);
        else if (value && (!(lks_type_of(value) & keywords[i].types) || is_negative_count))
            (void)lks_give_up(compiler, LKS_EINVAL, "the schema's \"%s\" has the wrong kind of value",
                              keywords[i].name);
    }
    if (lks_named_types(lks_field(schema, "type")) == 0)
        (void)lks_give_up(compiler, LKS_EINVAL,
                          "the schema's \"type\" must be null, boolean, integer, number, "
                          "string, array or object, or a list of those");
}

void lks_add_term(lks_compiler *compiler, lks_terms *terms, const json_t *schema) {
    const json_t *negated = lks_field(schema, "not"); /* Zod writes "never" so. */
    if (json_is_true(negated) || (json_is_object(negated) && json_object_size(negated) == 0))
        schema = json_false();
    terms->is_impossible |= json_is_false(schema);
    for (size_t i = 0; i < terms->count; i++)
        schema = terms->schemas[i] == schema ? NULL : schema;
    if (!schema || json_is_boolean(schema) || !lks_spend(compiler, 10))
        return;
    if (!json_is_object(schema)) {
        (void)lks_give_up(compiler, LKS_EINVAL,
                          "a schema and each of its parts must be an object or a boolean");
        return;
    }
    if (terms->count == LKS_MOST_TERMS) {
        (void)lks_cannot_enforce(compiler, "allOf, anyOf and $ref of over %d schemas for one value",
                                 LKS_MOST_TERMS);
        return;
    }
    terms->schemas[terms->count++] = schema;
    check_keywords(compiler, schema);
    const json_t *reference = lks_field(schema, "$ref"), *all = lks_field(schema, "allOf");
    const json_t *target = lks_follow_reference(compiler->root, lks_text_of(reference));
    if (reference && !target)
        (void)lks_cannot_enforce(compiler, "$ref \"%.100s\", which points to no part of it,",
                                 lks_text_of(reference));
    lks_add_term(compiler, terms, target);
    for (size_t i = 0; i < json_array_size(all) && lks_spend(compiler, 1); i++)
        lks_add_term(compiler, terms, json_array_get(all, i));
}

json_t *lks_find_keyword(const lks_terms *terms, const char *keyword) {
    for (size_t i = 0; i < terms->count; i++)
        if (lks_field(terms->schemas[i], keyword))
            return lks_field(terms->schemas[i], keyword);
    return NULL;
}

static uint32_t count_in(const json_t *schema, const char *keyword, uint32_t otherwise) {
    const json_t *count = lks_field(schema, keyword);
    return count ? (uint32_t)fmin(fmax(json_number_value(count), 0), LKS_UNBOUNDED) : otherwise;
}

uint32_t lks_least_count(const lks_terms *terms, const char *keyword) {
    uint32_t least = 0;
    for (size_t i = 0; i < terms->count; i++)
        least = MAX(least, count_in(terms->schemas[i], keyword, 0));
    return least;
}

uint32_t lks_most_count(const lks_terms *terms, const char *keyword) {
    uint32_t most = LKS_UNBOUNDED;
    for (size_t i = 0; i < terms->count; i++)
        most = MIN(most, count_in(terms->schemas[i], keyword, LKS_UNBOUNDED));
    return most;
}
