/* daemon/text/grammar/compiler.h: what the files that compile a schema share. */
#ifndef LKS_DAEMON_TEXT_GRAMMAR_COMPILER_H
#define LKS_DAEMON_TEXT_GRAMMAR_COMPILER_H

#include "daemon/text/grammar/characters.h"
#include "daemon/text/grammar/schema.h"

#define LKS_MOST_TERMS 32

/* The schemas that one value must all meet, with their references and allOf laid out. Starts zeroed. */
typedef struct {
    const json_t *schemas[LKS_MOST_TERMS];
    /* How many of its anyOf and oneOf, in that order, have their branch among the terms. */
    uint8_t n_decided[LKS_MOST_TERMS];
    size_t count;
    bool is_impossible;
} lks_terms;

typedef enum { LKS_AS_JSON, LKS_AS_TEXT, LKS_AS_PARAMETERS } lks_value_form;

typedef struct {
    lks_grammar *grammar;
    const json_t *root;
    const lks_parameter_form *parameters;
    json_t *compiled; /* rules by their terms, which ends recursion */
    lks_rule blank, comma, any_string;
    unsigned depth;
    lks_error error; /* the first */
} lks_compiler;

/* Notes an error, unless there is one, and yields LKS_NEVER. */
#define lks_give_up(compiler, ...)                                                                           \
    (lks_error_set((compiler)->error.code ? NULL : &(compiler)->error, __VA_ARGS__), (lks_rule)LKS_NEVER)
#define lks_cannot_enforce(compiler, format, ...)                                                            \
    lks_give_up(compiler, LKS_EUNSUPPORTED, "the schema's " format " cannot be enforced", __VA_ARGS__)
#define lks_lack_memory(compiler) lks_give_up(compiler, LKS_ENOMEM, "out of memory for the schema")

/* terms.c */
/* False once the schema has taken too long, or has an error. */
bool lks_spend(lks_compiler *compiler, size_t work);
void lks_add_term(lks_compiler *compiler, lks_terms *terms, const json_t *schema); /* NULL adds nothing */
/* The first term's value for the keyword, or NULL. */
json_t *lks_find_keyword(const lks_terms *terms, const char *keyword);
/* The tightest of the terms' counts. */
uint32_t lks_least_count(const lks_terms *terms, const char *keyword);
uint32_t lks_most_count(const lks_terms *terms, const char *keyword);

/* schema.c */
lks_rule lks_compile(lks_compiler *compiler, const lks_terms *terms, unsigned types, lks_value_form form);

/* scalars.c */
lks_rule lks_compile_listed(lks_compiler *compiler, const lks_terms *terms, unsigned types,
                            lks_value_form form);
lks_rule lks_compile_number(lks_compiler *compiler, const lks_terms *terms, bool has_fraction);
lks_rule lks_compile_string(lks_compiler *compiler, const lks_terms *terms, lks_value_form form);

/* containers.c */
lks_rule lks_compile_array(lks_compiler *compiler, const lks_terms *terms);
lks_rule lks_compile_object(lks_compiler *compiler, const lks_terms *terms, lks_value_form form);

#endif
