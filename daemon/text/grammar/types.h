/* daemon/text/grammar/types.h: what can be told of a JSON schema at a glance. `root` is the whole schema, in
 * which references are looked up. */
#ifndef LKS_DAEMON_TEXT_GRAMMAR_TYPES_H
#define LKS_DAEMON_TEXT_GRAMMAR_TYPES_H

#include "daemon/text/json_parse.h"

enum {
    LKS_JSON_NULL = 1,
    LKS_JSON_BOOLEAN = 2,
    LKS_JSON_INTEGER = 4,
    LKS_JSON_FRACTION = 8,
    LKS_JSON_STRING = 16,
    LKS_JSON_ARRAY = 32,
    LKS_JSON_OBJECT = 64,
    LKS_ANY_JSON = 127
};

unsigned lks_type_of(const json_t *value);
/* Those of a `type` keyword: all without one, and 0 if it names something else. */
unsigned lks_named_types(const json_t *type);
/* At least the types that the schema allows. It takes a bounded time. */
unsigned lks_possible_types(const json_t *root, const json_t *schema);
/* Likewise, for a property of the root. */
unsigned lks_property_types(const json_t *root, const char *name);

/* What a reference such as #/$defs/name points to, or NULL. Nothing outside the root is ever read. */
const json_t *lks_follow_reference(const json_t *root, const char *reference);
/* As JSON Schema compares them: 1 equals 1.0. */
bool lks_values_equal(const json_t *a, const json_t *b);
bool lks_list_holds(const json_t *list, const json_t *value);

/* What is known of a value that is to meet one of two schemas. */
typedef struct {
    const json_t *root;
    unsigned types;
    const char *tag; /* a property that it has, or NULL */
    size_t work;     /* grows by about the count of comparisons */
} lks_choice_context;

/* True only if it cannot meet both. */
bool lks_schemas_exclude(lks_choice_context *context, const json_t *a, const json_t *b);

#endif
