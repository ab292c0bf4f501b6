/* A byte for the style of calls, a byte of flags, and what a model wrote. It is read byte by byte and in
 * pieces, which must give the same parts. */
#include <string.h>

#include "daemon/text/json_parse.h"
#include "daemon/text/reply/reader.h"
#include "tests/fuzz/vocabulary.h"

enum { HAS_MARKERS = 1, IS_THINKING = 2, IS_CUT = 4, TAKES_ONE_CALL = 8, HAS_STOPS = 16, HAS_NO_TOOLS = 128 };

static json_t *tools(void) {
    static const char schemas[] =
        "{\"run\": {\"properties\": {\"command\": {\"type\": \"string\"}}},"
        "\"set\": {\"properties\": {\"n\": {\"type\": \"integer\"}, \"on\": {\"type\": \"boolean\"},"
        "\"note\": {\"type\": [\"string\", \"null\"]}, \"items\": {\"type\": \"array\"}}}}";
    static json_t *parsed;
    return parsed ? parsed : (parsed = json_loads(schemas, 0, NULL));
}

/* The marker that the text starts with, or else its first byte. */
static uint32_t take_token(const lks_tokenizer *tokenizer, span *text) {
    bool may_be_marker = text->data[0] == '<' || text->data[0] == '[' || text->data[0] == '\xEF';
    for (int32_t token = END_TOKEN; may_be_marker && token < (int32_t)lks_tokenizer_size(tokenizer);
         token++) {
        size_t size = 0;
        const char *bytes = lks_tokenizer_bytes(tokenizer, token, false, &size);
        if (size <= text->size && memcmp(bytes, text->data, size) == 0 && lks_is_marker(tokenizer, token)) {
            *text = (span){text->data + size, text->size - size};
            return (uint32_t)token;
        }
    }
    return take_byte(text);
}

static void record_events(lks_reply *reply, lks_buffer *record) {
    for (lks_reply_event event; lks_reply_next(reply, &event);) {
        const lks_part *part = event.part;
        CHECK(is_utf8(event.bytes, event.size));
        lks_buffer_append(record, event.bytes, event.size);
        if (event.change != LKS_PART_GROWS)
            lks_buffer_printf(record, "\xFF%d %d %s %d", event.change, part->kind,
                              part->name.data ? part->name.data : "",
                              event.change == LKS_PART_CLOSES && part->is_whole);
    }
}

static void check_arguments(const lks_part *call) {
    lks_buffer object =
        buffer_of((span){call->text.data, call->is_whole ? call->text.size : call->sound_size});
    lks_buffer_puts(&object, call->is_whole ? "" : "}");
    lks_error err;
    json_t *value = lks_parse_json(object.data, object.size, &err);
    /* Both are valid JSON, which our parser does not take. */
    CHECK(json_is_object(value) || strstr(err.text, "NUL byte in object key") || strstr(err.text, "nested"));
    json_decref(value);
    lks_buffer_free(&object);
}

static lks_buffer read_in_pieces(const lks_reply_form *form, span text, size_t piece, bool is_cut) {
    lks_reader reader;
    lks_buffer record = {0};
    CHECK(lks_reader_init(&reader, form));
    for (size_t count = 1; text.size > 0; count++) {
        uint32_t token = take_token(form->tokenizer, &text);
        /* No vocabulary has every piece, so its first bytes are put where the reader gathers a token's. */
        if (token < END_TOKEN && count % piece != 0 && text.size > 0)
            CHECK(lks_buffer_append(&reader.partial, &(char){(char)token}, 1));
        else
            CHECK(lks_reader_take(&reader, token));
        record_events(&reader.reply, &record);
    }
    CHECK(lks_reader_finish(&reader, is_cut));
    record_events(&reader.reply, &record);
    for (size_t i = 0; i < reader.reply.n_parts; i++)
        if (lks_part_at(&reader.reply, i)->kind == LKS_PART_CALL)
            check_arguments(lks_part_at(&reader.reply, i));
    lks_reader_free(&reader);
    return record;
}

static void run(span input) {
    lks_call_style style = take_byte(&input) % 8 % (LKS_CALLS_DSML + 1);
    unsigned flags = take_byte(&input);
    lks_syntax syntax;
    lks_reply_form form = {.tokenizer = byte_tokenizer(flags & HAS_MARKERS),
                           .syntax = &syntax,
                           .thought = flags & IS_THINKING ? LKS_THOUGHT_BEGUN : LKS_THOUGHT_POSSIBLE,
                           .tools = flags & HAS_NO_TOOLS ? NULL : tools(),
                           .takes_one_call = flags & TAKES_ONE_CALL};
    lks_syntax_init(&syntax, form.tokenizer, "<think>", style);
    if (flags & HAS_STOPS)
        CHECK(lks_stops_add(&form.stops, "aab", 3) && lks_stops_add(&form.stops, "é\n", 3));
    lks_buffer expected = read_in_pieces(&form, input, 1, flags & IS_CUT);
    const size_t pieces[] = {2 + input.size % 7, SIZE_MAX};
    for (size_t i = 0; i < LKS_COUNT(pieces); i++) {
        lks_buffer found = read_in_pieces(&form, input, pieces[i], flags & IS_CUT);
        CHECK(are_equal(&expected, &found));
        lks_buffer_free(&found);
    }
    lks_buffer_free(&expected);
    lks_stops_free(&form.stops);
}

const fuzz_target reply_target = {"reply", .run = run};
