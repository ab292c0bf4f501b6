/* Drives the tokenizer for tool.py. Each line of standard input is a JSON request, and gets one
 * line of JSON back. Bytes travel as hexadecimal strings, since not all of them are UTF-8. */
#include <jansson.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "daemon/text/tokenizer/tokenizer.h"

static int nibble(char digit) {
    return digit <= '9' ? digit - '0' : digit - 'a' + 10;
}

static lks_buffer bytes_of(const json_t *request, const char *key) {
    const json_t *value = json_object_get(request, key);
    const char *hex = json_string_value(value);
    lks_buffer bytes = {0};
    char *data = hex ? lks_buffer_extend(&bytes, json_string_length(value) / 2) : NULL;
    for (size_t i = 0; data && i < bytes.size; i++)
        data[i] = (char)(nibble(hex[2 * i]) * 16 + nibble(hex[2 * i + 1]));
    return bytes;
}

static json_t *hex_of(const char *bytes, size_t size) {
    lks_buffer hex = {0};
    char *digits = lks_buffer_extend(&hex, 2 * size);
    for (size_t i = 0; digits && i < 2 * size; i++)
        digits[i] = "0123456789abcdef"[(unsigned char)bytes[i / 2] >> (i % 2 ? 0 : 4) & 15];
    json_t *value = json_stringn(hex.data, hex.size);
    lks_buffer_free(&hex);
    return value;
}

static json_t *hex_of_ids(const int32_t *ids, size_t n_ids) {
    return hex_of((const char *)ids, n_ids * sizeof *ids);
}

static lks_optional_int setting(const json_t *request, const char *key) {
    const json_t *value = json_object_get(request, key);
    return (lks_optional_int){json_is_integer(value), json_integer_value(value)};
}

static bool flag(const json_t *request, const char *key) {
    return json_is_true(json_object_get(request, key));
}

static double cpu_seconds(void) {
    return (double)clock() / CLOCKS_PER_SEC;
}

static json_t *open_tokenizer(lks_tokenizer **tokenizer, const json_t *request) {
    lks_vocabulary vocabulary = {
        .kind = (lks_vocabulary_kind)setting(request, "kind").value,
        .tokenizer_json = bytes_of(request, "tokenizer_json"),
        .tokenizer_config_json = bytes_of(request, "tokenizer_config_json"),
        .special_tokens_map_json = bytes_of(request, "special_tokens_map_json"),
        .model = bytes_of(request, "model"),
        .pre = bytes_of(request, "pre"),
        .tokens = {bytes_of(request, "tokens"), bytes_of(request, "tokens_ends")},
        .merges = {bytes_of(request, "merges"), bytes_of(request, "merges_ends")},
        .token_types = bytes_of(request, "token_types"),
        .scores = bytes_of(request, "scores"),
        .bos_id = setting(request, "bos_id"),
        .eos_id = setting(request, "eos_id"),
        .eot_id = setting(request, "eot_id"),
        .eom_id = setting(request, "eom_id"),
        .unk_id = setting(request, "unk_id"),
        .add_bos = setting(request, "add_bos"),
        .add_eos = setting(request, "add_eos"),
        .add_space_prefix = setting(request, "add_space_prefix"),
        .stop_ids = bytes_of(request, "stop_ids"),
        .chat_template = bytes_of(request, "chat_template"),
    };
    lks_error err;
    lks_tokenizer_close(*tokenizer);
    double start = cpu_seconds();
    bool ok = lks_tokenizer_open(tokenizer, &vocabulary, &err);
    double seconds = cpu_seconds() - start;
    lks_vocabulary_free(&vocabulary);
    if (!ok)
        return json_pack("{ss}", "error", err.text);
    json_t *roles = json_array();
    for (lks_token_role role = 0; role < LKS_ROLE_COUNT; role++)
        json_array_append_new(roles, json_pack("[io]", lks_tokenizer_role_id(*tokenizer, role),
                                               hex_of(lks_tokenizer_role_text(*tokenizer, role),
                                                      strlen(lks_tokenizer_role_text(*tokenizer, role)))));
    size_t n_stops = 0;
    const int32_t *stops = lks_tokenizer_stop_ids(*tokenizer, &n_stops);
    return json_pack("{sf,si,so,so}", "seconds", seconds, "size", (int)lks_tokenizer_size(*tokenizer),
                     "roles", roles, "stop_ids", hex_of_ids(stops, n_stops));
}

typedef struct {
    const lks_tokenizer *tokenizer;
    const lks_buffer *text;
    lks_encode_options options;
    pthread_t thread;
    bool ok;
    int32_t *ids;
    size_t n_ids;
    lks_error err;
} encoding;

static void *run_encoding(void *context) {
    encoding *job = context;
    job->ok = lks_tokenizer_encode(job->tokenizer, job->text->data, job->text->size, &job->options, &job->ids,
                                   &job->n_ids, &job->err);
    return NULL;
}

/* Encodes the text on one thread, or on four at once, and returns each one's ids. */
static json_t *encode(const lks_tokenizer *tokenizer, const json_t *request) {
    lks_buffer text = bytes_of(request, "text"), ranges = bytes_of(request, "untrusted");
    lks_encode_options options = {flag(request, "add_special"), flag(request, "parse_control"),
                                  (const void *)ranges.data, ranges.size / sizeof(lks_text_range)};
    encoding jobs[4];
    size_t n_jobs = flag(request, "concurrent") ? LKS_COUNT(jobs) : 1;
    double start = cpu_seconds();
    for (size_t i = 0; i < n_jobs; i++) {
        jobs[i] = (encoding){.tokenizer = tokenizer, .text = &text, .options = options};
        if (pthread_create(&jobs[i].thread, NULL, run_encoding, &jobs[i]) != 0)
            abort();
    }
    for (size_t i = 0; i < n_jobs; i++)
        pthread_join(jobs[i].thread, NULL);
    json_t *reply = json_pack("{sf,s[]}", "seconds", cpu_seconds() - start, "ids");
    for (size_t i = 0; i < n_jobs; i++) {
        if (!jobs[i].ok)
            json_object_set_new(reply, "error", json_string(jobs[i].err.text));
        json_array_append_new(json_object_get(reply, "ids"), hex_of_ids(jobs[i].ids, jobs[i].n_ids));
        free(jobs[i].ids);
    }
    lks_buffer_free(&text);
    lks_buffer_free(&ranges);
    return reply;
}

static json_t *decode(const lks_tokenizer *tokenizer, const json_t *request) {
    lks_buffer ids = bytes_of(request, "ids"), text = {0};
    lks_tokenizer_decode(tokenizer, (const void *)ids.data, ids.size / sizeof(int32_t),
                         flag(request, "keep_special"), &text);
    json_t *reply = json_pack("{so}", "text", hex_of(text.data, text.size));
    lks_buffer_free(&ids);
    lks_buffer_free(&text);
    return reply;
}

static json_t *describe(const lks_tokenizer *tokenizer, const json_t *request) {
    int32_t id = (int32_t)setting(request, "id").value;
    size_t size = 0;
    const char *bytes = lks_tokenizer_bytes(tokenizer, id, flag(request, "starts_text"), &size);
    return json_pack("{so,sb,sb,sb}", "bytes", hex_of(bytes, size), "control",
                     lks_tokenizer_is_control(tokenizer, id), "special",
                     lks_tokenizer_is_special(tokenizer, id), "stop", lks_tokenizer_is_stop(tokenizer, id));
}

static json_t *answer(lks_tokenizer **tokenizer, const json_t *request) {
    if (flag(request, "open"))
        return open_tokenizer(tokenizer, request);
    if (*tokenizer && flag(request, "encode"))
        return encode(*tokenizer, request);
    if (*tokenizer && flag(request, "decode"))
        return decode(*tokenizer, request);
    if (*tokenizer && flag(request, "describe"))
        return describe(*tokenizer, request);
    return json_pack("{ss}", "error", "unknown request, or no tokenizer is open");
}

int main(void) {
    lks_tokenizer *tokenizer = NULL;
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size = 0; (size = getline(&line, &capacity, stdin)) > 0;) {
        json_t *request = json_loadb(line, (size_t)size, 0, NULL), *reply = answer(&tokenizer, request);
        json_dumpf(reply, stdout, JSON_COMPACT);
        putchar('\n');
        fflush(stdout);
        json_decref(request);
        json_decref(reply);
    }
    free(line);
    lks_tokenizer_close(tokenizer);
    return 0;
}
