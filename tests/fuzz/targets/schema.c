/* Sections: a JSON schema, and the choices of a model that writes under its masks. */
#include "daemon/text/grammar/schema.h"

#include <string.h>

#include "daemon/text/reply/syntax.h"
#include "tests/fuzz/masks.h"
#include "tests/fuzz/vocabulary.h"

#define MOST_TOKENS 100

static const lks_lexicon *byte_lexicon(void) {
    static lks_lexicon lexicon;
    const lks_tokenizer *tokenizer = byte_tokenizer(false);
    CHECK(lexicon.n_tokens > 0 || lks_fill_lexicon(&lexicon, tokenizer, lks_tokenizer_size(tokenizer)));
    return &lexicon;
}

static void check_value(const json_t *schema, const lks_buffer *text) {
    lks_error err;
    json_t *value = lks_parse_json(text->data, text->size, &err);
    /* Both are valid JSON, which jansson cannot hold. */
    CHECK(value || strstr(err.text, "NUL byte in object key") || strstr(err.text, "real number overflow"));
    CHECK(!value || lks_type_of(value) & lks_possible_types(schema, schema));
    json_decref(value);
}

static void generate(const json_t *schema, const lks_grammar *grammar, span choices) {
    static const uint32_t end_token = END_TOKEN;
    lks_follower follower = {grammar, byte_lexicon(), &end_token, .n_end_tokens = 1};
    lks_buffer text = {0};
    uint32_t token = 0;
    for (size_t i = 0; i < MOST_TOKENS && take_allowed_token(&follower, &choices, &token); i++) {
        if (token == END_TOKEN) {
            check_value(schema, &text);
            break;
        }
        size_t size = 0;
        const char *bytes = lks_lexicon_bytes(follower.lexicon, token, &size);
        lks_buffer_append(&text, bytes, size);
    }
    lks_buffer_free(&text);
    lks_follower_free(&follower);
}

static void run(span input) {
    span source = take_section(&input);
    lks_error err = {0};
    lks_grammar grammar = {0};
    lks_rule rule = LKS_NEVER;
    json_t *schema = lks_parse_json(source.data, source.size, &err);
    if (accepted(schema && lks_schema_rule(&grammar, schema, LKS_ANY_JSON, &rule, &err) &&
                     lks_grammar_finish(&grammar, rule, &err),
                 &err))
        generate(schema, &grammar, input);
    lks_grammar_free(&grammar);
    json_decref(schema);
}

const fuzz_target schema_target = {"schema", .run = run};
