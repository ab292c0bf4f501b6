/* Sections: a text, tokenizer.json, tokenizer_config.json and special_tokens_map.json. The gguf and message
 * targets reach the tokenizers of GGUF files. */
#include <stdlib.h>

#include "tests/fuzz/vocabulary.h"

static void check_round_trip(span text) {
    const lks_tokenizer *tokenizer = byte_tokenizer(true);
    lks_encode_options options = {.parse_control = true};
    lks_buffer original = buffer_of(text), decoded = {0};
    int32_t *ids = NULL;
    size_t n_ids = 0;
    lks_error err;
    bool is_encoded = lks_tokenizer_encode(tokenizer, text.data, text.size, &options, &ids, &n_ids, &err);
    CHECK(is_encoded == is_utf8(text.data, text.size));
    if (is_encoded)
        CHECK(lks_tokenizer_decode(tokenizer, ids, n_ids, true, &decoded) && are_equal(&original, &decoded));
    lks_buffer_free(&original);
    lks_buffer_free(&decoded);
    free(ids);
}

static void run(span input) {
    span text = take_section(&input);
    lks_vocabulary vocabulary = {.kind = LKS_VOCABULARY_JSON};
    vocabulary.tokenizer_json = buffer_of(take_section(&input));
    vocabulary.tokenizer_config_json = buffer_of(take_section(&input));
    vocabulary.special_tokens_map_json = buffer_of(input);
    check_round_trip(text);
    try_tokenizer(&vocabulary, text);
    lks_vocabulary_free(&vocabulary);
}

const fuzz_target tokenizer_target = {"tokenizer", .run = run};
