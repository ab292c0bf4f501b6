/* Reads the vocabulary and the merges of a tokenizer.json in place. */
#include <ctype.h>

#include "daemon/text/tokenizer/json.h"

typedef struct {
    const char *file, *at, *end;
    lks_error *err;
} cursor;

static bool damaged(const cursor *in, const char *wanted) {
    if (in->at >= in->end)
        return lks_fail(in->err, LKS_EFORMAT, "the file is cut short after %td bytes", in->end - in->file);
    return lks_fail(in->err, LKS_EFORMAT, "expected %s at byte %td", wanted, in->at - in->file);
}

/* Skips white space and returns the next character, or NUL at the end. */
static char peek(cursor *in) {
    for (; in->at < in->end; in->at++)
        if (*in->at != ' ' && *in->at != '\n' && *in->at != '\r' && *in->at != '\t')
            return *in->at;
    return '\0';
}

static bool accept(cursor *in, char wanted) {
    bool present = peek(in) == wanted;
    in->at += present;
    return present;
}

static bool expect(cursor *in, char wanted) {
    char quoted[] = {'\'', wanted, '\'', '\0'};
    return accept(in, wanted) || damaged(in, quoted);
}

/* Sets *raw to what lies between a string's quotes. */
static bool skip_string(cursor *in, lks_slice *raw) {
    *raw = (lks_slice){in->at, 0};
    if (!accept(in, '"'))
        return damaged(in, "a string");
    const char *start = in->at;
    while (in->at < in->end && *in->at != '"')
        in->at += *in->at == '\\' && in->at + 1 < in->end ? 2 : 1;
    *raw = (lks_slice){start, (size_t)(in->at - start)};
    return expect(in, '"');
}

/* A string with escapes is left to jansson, and then lies in scratch. */
static bool read_string(cursor *in, lks_buffer *scratch, lks_slice *text) {
    if (!skip_string(in, text))
        return false;
    if (!memchr(text->data, '\\', text->size))
        return true;
    json_t *value = json_loadb(text->data - 1, text->size + 2, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    if (!value) {
        in->at = text->data;
        return damaged(in, "a string with valid escapes");
    }
    lks_buffer_truncate(scratch, 0);
    bool ok = lks_buffer_append(scratch, json_string_value(value), json_string_length(value));
    json_decref(value);
    *text = lks_slice_of_buffer(scratch);
    return ok || lks_tokenizer_no_memory(in->err);
}

/* Stops at the comma or bracket after a value. Whoever reads the value checks its syntax. */
static bool skip_value(cursor *in) {
    for (size_t depth = 0;;) {
        char next = peek(in);
        bool closes = next == '}' || next == ']';
        lks_slice ignored;
        if (next == '\0')
            return damaged(in, "a value");
        if (depth == 0 && (closes || next == ','))
            return true;
        if (next != '"')
            in->at++;
        else if (!skip_string(in, &ignored))
            return false;
        depth = depth + (next == '{' || next == '[') - closes;
    }
}

/* Calls `read` at each item of the object or array that `brackets` encloses. */
static bool read_items(cursor *in, const char brackets[2], bool (*read)(cursor *, void *), void *context) {
    if (!expect(in, brackets[0]))
        return false;
    if (accept(in, brackets[1]))
        return true;
    do {
        if (!read(in, context))
            return false;
    } while (accept(in, ','));
    return expect(in, brackets[1]);
}

static bool find_in_model(cursor *in, void *context) {
    lks_json_bulk *bulk = context;
    lks_slice key;
    if (!skip_string(in, &key) || !expect(in, ':'))
        return false;
    const char *start = in->at;
    if (!skip_value(in))
        return false;
    if (lks_slice_is(key, "vocab") || lks_slice_is(key, "merges"))
        *(key.data[0] == 'v' ? &bulk->vocab : &bulk->merges) = (lks_slice){start, (size_t)(in->at - start)};
    return true;
}

static bool find_in_root(cursor *in, void *context) {
    lks_slice key;
    if (!skip_string(in, &key) || !expect(in, ':'))
        return false;
    return lks_slice_is(key, "model") ? read_items(in, "{}", find_in_model, context) : skip_value(in);
}

bool lks_json_bulk_find(lks_json_bulk *bulk, lks_slice file, lks_buffer *rest, lks_error *err) {
    *bulk = (lks_json_bulk){file, {file.data, 0}, {file.data, 0}};
    size_t valid = lks_valid_prefix(file);
    cursor in = {file.data, file.data, file.data + file.size, err};
    if (!read_items(&in, "{}", find_in_root, bulk))
        return false;
    if (valid < file.size)
        return lks_fail(err, LKS_EFORMAT, "invalid UTF-8 at byte %zu", valid);
    bool in_order = bulk->vocab.data < bulk->merges.data;
    lks_slice holes[] = {in_order ? bulk->vocab : bulk->merges, in_order ? bulk->merges : bulk->vocab};
    const char *at = file.data;
    for (size_t i = 0; i < LKS_COUNT(holes); i++) {
        lks_buffer_append(rest, at, (size_t)(holes[i].data - at));
        lks_buffer_puts(rest, holes[i].size > 0 ? "null" : "");
        at = holes[i].data + holes[i].size;
    }
    return lks_buffer_append(rest, at, (size_t)(in.end - at)) || lks_tokenizer_no_memory(err);
}

typedef struct {
    lks_tokenizer *tokenizer;
    lks_buffer left, right;
} loader;

static bool read_token(cursor *in, void *context) {
    loader *load = context;
    lks_slice spelling;
    if (!read_string(in, &load->left, &spelling) || !expect(in, ':'))
        return false;
    if (!isdigit((unsigned char)peek(in)))
        return damaged(in, "a token id");
    int64_t id = 0;
    for (; in->at < in->end && isdigit((unsigned char)*in->at) && id < INT64_MAX / 10; in->at++)
        id = id * 10 + (*in->at - '0');
    return lks_table_put(&load->tokenizer->table, id, spelling, LKS_TRAIT_LEARNED, in->err);
}

static bool read_merge(cursor *in, void *context) {
    loader *load = context;
    lks_tokenizer *tokenizer = load->tokenizer;
    lks_slice left, right;
    if (!accept(in, '['))
        return read_string(in, &load->left, &left) &&
               lks_bpe_add_merge_line(&tokenizer->bpe, &tokenizer->table, left, in->err);
    return read_string(in, &load->left, &left) && expect(in, ',') && read_string(in, &load->right, &right) &&
           expect(in, ']') && lks_bpe_add_merge(&tokenizer->bpe, &tokenizer->table, left, right, in->err);
}

bool lks_json_bulk_load(const lks_json_bulk *bulk, lks_tokenizer *tokenizer, lks_error *err) {
    if (bulk->vocab.size == 0 || bulk->merges.size == 0)
        return lks_fail(err, LKS_EFORMAT, "model.%s is missing", bulk->vocab.size == 0 ? "vocab" : "merges");
    loader load = {.tokenizer = tokenizer};
    cursor vocab = {bulk->file.data, bulk->vocab.data, bulk->file.data + bulk->file.size, err},
           merges = vocab;
    merges.at = bulk->merges.data;
    bool ok = read_items(&vocab, "{}", read_token, &load) &&
              (tokenizer->table.count > 0 || lks_fail(err, LKS_EFORMAT, "model.vocab is empty")) &&
              read_items(&merges, "[]", read_merge, &load);
    lks_buffer_free(&load.left);
    lks_buffer_free(&load.right);
    return ok;
}
