#include "tests/fuzz/vocabulary.h"

#include <stdlib.h>
#include <string.h>

static void add_token(lks_vocabulary *vocabulary, const char *text, int32_t type) {
    CHECK(lks_string_list_add(&vocabulary->tokens, text, strlen(text)) &&
          lks_buffer_append(&vocabulary->token_types, &type, sizeof type));
}

static void add_bytes(lks_vocabulary *vocabulary) {
    /* GPT-2's alphabet moves the bytes that do not print to U+0100 and on. */
    for (unsigned byte = 0, spare = 256; byte < 256; byte++) {
        bool prints = (byte > ' ' && byte < 127) || (byte > 160 && byte != 173);
        unsigned code = prints ? byte : spare++;
        char narrow[] = {(char)code, 0}, wide[] = {(char)(0xC0 | code >> 6), (char)(0x80 | (code & 63)), 0};
        add_token(vocabulary, code < 128 ? narrow : wide, LKS_TOKEN_NORMAL);
    }
}

lks_vocabulary byte_vocabulary(bool has_markers) {
    static const char *const words[][2] = {{"ab", "a b"}, {"\":", "\" :"}, {"\"}", "\" }"},
                                           {"10", "1 0"}, {"Ã©", "Ã ©"},   {"</", "< /"}};
    static const char *const markers[] = {"<think>",        "</think>",     "<tool_call>",
                                          "</tool_call>",   "[CALL_ID]",    "[ARGS]",
                                          "<|python_tag|>", "[TOOL_CALLS]", "｜DSML｜"};
    const size_t first_special = 4;
    lks_vocabulary vocabulary = {.kind = LKS_VOCABULARY_GGUF,
                                 .model = buffer_of((span){"gpt2", 4}),
                                 .pre = buffer_of((span){"gpt-2", 5}),
                                 .eos_id = {true, END_TOKEN}};
    add_bytes(&vocabulary);
    add_token(&vocabulary, "<|im_end|>", LKS_TOKEN_CONTROL);
    for (size_t i = 0; i < LKS_COUNT(words); i++) {
        add_token(&vocabulary, words[i][0], LKS_TOKEN_NORMAL);
        CHECK(lks_string_list_add(&vocabulary.merges, words[i][1], strlen(words[i][1])));
    }
    for (size_t i = 0; has_markers && i < LKS_COUNT(markers); i++)
        add_token(&vocabulary, markers[i], i < first_special ? LKS_TOKEN_USER_DEFINED : LKS_TOKEN_CONTROL);
    return vocabulary;
}

const lks_tokenizer *byte_tokenizer(bool has_markers) {
    static lks_tokenizer *opened[2];
    if (!opened[has_markers]) {
        lks_vocabulary vocabulary = byte_vocabulary(has_markers);
        lks_error err;
        CHECK(lks_tokenizer_open(&opened[has_markers], &vocabulary, &err));
        lks_vocabulary_free(&vocabulary);
    }
    return opened[has_markers];
}

static void try_text(const lks_tokenizer *tokenizer, span text, lks_encode_options options) {
    int32_t *ids = NULL;
    size_t n_ids = 0;
    lks_error err = {0};
    lks_buffer decoded = {0};
    char *exact = exact_copy(text);
    if (accepted(lks_tokenizer_encode(tokenizer, exact, text.size, &options, &ids, &n_ids, &err), &err))
        CHECK(is_utf8(text.data, text.size) && lks_tokenizer_decode(tokenizer, ids, n_ids, true, &decoded));
    int32_t unknown = lks_tokenizer_role_id(tokenizer, LKS_ROLE_UNK);
    for (size_t i = 0; i < n_ids; i++) {
        CHECK(ids[i] >= 0 && (uint32_t)ids[i] < lks_tokenizer_size(tokenizer));
        CHECK(options.parse_control || ids[i] == unknown || !lks_tokenizer_is_control(tokenizer, ids[i]));
    }
    lks_buffer_free(&decoded);
    free(exact);
    free(ids);
}

void try_tokenizer(const lks_vocabulary *vocabulary, span text) {
    static const char sample[] = "<s> ab e\xCC\x81 1234<|im_end|>'S \n<think>😀";
    lks_tokenizer *tokenizer = NULL;
    lks_error err = {0};
    if (!accepted(lks_tokenizer_open(&tokenizer, vocabulary, &err), &err))
        return;
    const span texts[] = {text, {sample, sizeof sample - 1}};
    for (size_t i = 0; i < LKS_COUNT(texts); i++) {
        lks_text_range middle = {texts[i].size / 3, texts[i].size / 2};
        try_text(tokenizer, texts[i], (lks_encode_options){0});
        try_text(tokenizer, texts[i], (lks_encode_options){true, true, &middle, 1});
    }
    size_t n_stops = 0;
    const int32_t *stops = lks_tokenizer_stop_ids(tokenizer, &n_stops);
    for (size_t i = 0; i < n_stops; i++)
        CHECK(lks_tokenizer_is_stop(tokenizer, stops[i]));
    lks_tokenizer_close(tokenizer);
}
