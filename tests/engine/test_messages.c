/* Messages and links: round trips of every kind, and every way that bytes can be damaged. */
#include "tests/engine/check.h"

#include <sched.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/link.h"

static void fill_record(const lks_record *record, char *value, uint64_t *seed);

static void fill_field(const lks_field *field, void *value, uint64_t *seed) {
    uint32_t count = random_below(seed, 4) ? random_below(seed, 5) : random_below(seed, 300);
    uint64_t bits = lks_mix64(*seed) >> random_below(seed, 64);
    switch (field->type) {
    case LKS_FIELD_BOOL:
        *(bool *)value = bits & 1;
        break;
    case LKS_FIELD_U32:
        *(uint32_t *)value = (uint32_t)(bits % (field->size + 1));
        break;
    case LKS_FIELD_U64:
    case LKS_FIELD_I64:
        *(uint64_t *)value = count % 2 ? bits : ~bits;
        break;
    case LKS_FIELD_F32:
        *(float *)value = (float)bits / 7 - 100;
        break;
    case LKS_FIELD_F64:
        *(double *)value = (double)bits / 7 - 100;
        break;
    case LKS_FIELD_TEXT:
        memset(value, 'a' + (int)(bits % 26), count < field->size ? count : field->size - 1);
        break;
    case LKS_FIELD_BLOB:
        for (size_t i = 0; i < count * field->size; i++)
            lks_buffer_append(value, &(uint8_t){(uint8_t)random_below(seed, 256)}, 1);
        break;
    case LKS_FIELD_RECORD:
        fill_record(field->record, value, seed);
        break;
    case LKS_FIELD_LIST:
        for (size_t i = 0; i < count % 20; i++)
            fill_record(field->record,
                        memset(lks_buffer_extend(value, field->record->size), 0, field->record->size), seed);
    }
}

static void fill_record(const lks_record *record, char *value, uint64_t *seed) {
    for (size_t i = 0; i < record->n_fields; i++)
        fill_field(&record->fields[i], value + record->fields[i].offset, seed);
}

/* Also looks for gaps between the fields, so that a member missing from its table shows. */
static void compare_records(const lks_record *record, const char *left, const char *right) {
    size_t covered = 0;
    for (size_t i = 0; i < record->n_fields; i++) {
        const lks_field *field = &record->fields[i];
        const void *a = left + field->offset, *b = right + field->offset;
        size_t size = field->type == LKS_FIELD_BOOL                                  ? 1
                      : field->type == LKS_FIELD_TEXT                                ? field->size
                      : field->type == LKS_FIELD_U32 || field->type == LKS_FIELD_F32 ? 4
                                                                                     : 8;
        if (field->type == LKS_FIELD_RECORD) {
            size = field->record->size;
            compare_records(field->record, a, b);
        } else if (field->type == LKS_FIELD_BLOB || field->type == LKS_FIELD_LIST) {
            const lks_buffer *x = a, *y = b;
            size = sizeof *x;
            EXPECT(x->size == y->size && (!x->size || !memcmp(x->data, y->data, x->size)), "%s", field->name);
        } else {
            EXPECT(memcmp(a, b, size) == 0, "%s differs", field->name);
        }
        size_t padding = field->offset - covered;
        EXPECT(padding < size && padding < 8, "a member before %s is not in the table", field->name);
        covered = field->offset + size;
    }
    EXPECT(record->size - covered < 8, "a last member is not in the table");
}

static void *new_value(const lks_record *record) {
    void *value = calloc(1, record->size + 1);
    EXPECT(value, "no memory");
    return value;
}

static void free_value(const lks_record *record, void *value) {
    lks_codec_release(record, value);
    free(value);
}

static void test_every_kind_survives_a_round_trip(void **state) {
    (void)state;
    uint64_t seed = 1;
    lks_buffer bytes = {0};
    for (uint32_t kind = 0; kind < LKS_MESSAGE_KINDS; kind++) {
        const lks_record *record = lks_message_record(kind);
        void *received = new_value(record); /* reused, as the worker reuses its step */
        for (int round = 0; round < 50; round++) {
            void *sent = new_value(record);
            fill_record(record, sent, &seed);
            assert_true(lks_codec_encode(&bytes, kind, record, sent, NULL));
            assert_true(lks_codec_decode(bytes.data, bytes.size, kind, record, received, NULL));
            compare_records(record, sent, received);
            free_value(record, sent);
        }
        free_value(record, received);
    }
    lks_buffer_free(&bytes);
}

/* From an allocation of the exact size, so that a sanitizer sees any read past the end. */
static bool decode_copy(const char *bytes, size_t size, uint32_t kind, lks_error *err) {
    const lks_record *record = lks_message_record(kind);
    void *value = new_value(record), *copy = malloc(size ? size : 1);
    EXPECT(copy, "no memory");
    bool ok = lks_codec_decode(memcpy(copy, bytes, size), size, kind, record, value, err);
    free(copy);
    free_value(record, value);
    return ok;
}

static void test_cut_and_scrambled_messages(void **state) {
    (void)state;
    uint64_t seed = 2;
    lks_buffer bytes = {0};
    for (uint32_t kind = 0; kind < LKS_MESSAGE_KINDS; kind++) {
        const lks_record *record = lks_message_record(kind);
        void *sent = new_value(record);
        fill_record(record, sent, &seed);
        assert_true(lks_codec_encode(&bytes, kind, record, sent, NULL));
        for (size_t size = 0; size <= bytes.size + 1; size++)
            EXPECT(decode_copy(bytes.data, size, kind, NULL) == (size == bytes.size),
                   "kind %u, %zu of %zu bytes", kind, size, bytes.size);
        for (int round = 0; round < 2000; round++) {
            char *at = bytes.data + random_below(&seed, (uint32_t)bytes.size), was = *at;
            lks_error err = {0};
            *at = (char)random_below(&seed, 256);
            assert_true(decode_copy(bytes.data, bytes.size, kind, &err) || err.text[0]);
            *at = was;
        }
        free_value(record, sent);
    }
    lks_buffer_free(&bytes);
}

static void test_named_damage(void **state) {
    (void)state;
#define CASE(name, kind, fields, want)                                                                       \
    { name, {0x93, LKS_PROTOCOL_VERSION, kind}, fields, sizeof(fields) - 1, kind, want }
    static const struct {
        const char *name;
        uint8_t head[3];
        const char *fields;
        size_t size;
        uint32_t kind;
        const char *want;
    } cases[] = {
        CASE("an array that claims 4 billion items", LKS_MESSAGE_COPY, "\xDD\xFF\xFF\xFF\xFF", "whole value"),
        CASE("a blob longer than the message", LKS_MESSAGE_COPY, "\x92\xC6\x7F\xFF\xFF\xFF\x01",
             "whole value"),
        CASE("a map", LKS_MESSAGE_COPY, "\x81\x01\x01", "whole value"),
        CASE("a field too few", LKS_MESSAGE_COPY, "\x91\x01", "2 fields"),
        CASE("a negative slot", LKS_MESSAGE_PINNED, "\x91\xFF", "arena_slot"),
        CASE("a slot past 32 bits", LKS_MESSAGE_PINNED, "\x91\xCF\0\0\0\x01\0\0\0\0", "arena_slot"),
        CASE("an unknown error code", LKS_MESSAGE_FAILURE, "\x92\x7F\xA0", "code"),
        CASE("half an output", LKS_MESSAGE_RESULT,
             "\x9C\x01\xC3\xC4\x01\0\xC4\0\xC4\0\xC4\0\x90\x96\0\0\0\0\0\0\xC4\0\xC4\0\0\0", "outputs"),
        {"another version",
         {0x93, LKS_PROTOCOL_VERSION + 1, LKS_MESSAGE_QUIT},
         "\x90",
         1,
         LKS_MESSAGE_QUIT,
         "different builds"},
        {"another kind",
         {0x93, LKS_PROTOCOL_VERSION, LKS_MESSAGE_QUIT},
         "\x90",
         1,
         LKS_MESSAGE_STEP,
         "unexpected"},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        char bytes[64];
        lks_error err = {0};
        memcpy(bytes, cases[i].head, 3);
        memcpy(bytes + 3, cases[i].fields, cases[i].size);
        EXPECT(!decode_copy(bytes, cases[i].size + 3, cases[i].kind, &err) && strstr(err.text, cases[i].want),
               "%s: '%s'", cases[i].name, err.text);
    }
}

static void test_a_link_keeps_order_without_its_folder(void **state) {
    (void)state;
    char folder[] = "/tmp/lks-link-XXXXXX";
    lks_link *daemon, *worker;
    lks_message_kind kind;
    lks_pinned_message sent;
    assert_non_null(mkdtemp(folder));
    assert_false(lks_link_dial(&worker, folder, LKS_JOBS_SOCKET, NULL));
    assert_true(lks_link_listen(&daemon, folder, LKS_JOBS_SOCKET, NULL));
    for (uint32_t i = 0; i < LKS_LINK_BACKLOG; i++) /* before the worker is there */
        assert_true(lks_link_send(daemon, LKS_MESSAGE_PINNED, &(lks_pinned_message){i}, NULL));
    assert_true(lks_link_dial(&worker, folder, LKS_JOBS_SOCKET, NULL));
    lks_link_remove_folder(folder);
    assert_int_not_equal(access(folder, F_OK), 0);
    assert_int_equal(lks_link_receive(daemon, false, &kind, NULL), LKS_LINK_EMPTY);
    for (uint32_t i = 0; i < LKS_LINK_BACKLOG; i++) {
        assert_int_equal(lks_link_receive(worker, true, &kind, NULL), LKS_LINK_MESSAGE);
        assert_true(lks_link_read(worker, kind, &sent, NULL));
        assert_true(lks_link_send(worker, LKS_MESSAGE_PINNED, &sent, NULL));
        assert_int_equal(lks_link_receive(daemon, true, &kind, NULL), LKS_LINK_MESSAGE);
        assert_true(lks_link_read(daemon, LKS_MESSAGE_PINNED, &sent, NULL));
        assert_int_equal(sent.arena_slots, i);
    }
    lks_link_shut(worker);
    assert_int_equal(lks_link_receive(worker, true, &kind, NULL), LKS_LINK_BROKEN);
    lks_link_close(worker);
    lks_link_close(daemon);
}

static void open_pair(lks_link **daemon, lks_link **worker) {
    char folder[] = "/tmp/lks-link-XXXXXX";
    assert_non_null(mkdtemp(folder));
    assert_true(lks_link_listen(daemon, folder, LKS_JOBS_SOCKET, NULL));
    assert_true(lks_link_dial(worker, folder, LKS_JOBS_SOCKET, NULL));
    lks_link_remove_folder(folder);
}

/* They wait in the socket together, so reads end at any place in their heads and bodies. */
static void test_a_link_parts_messages_of_any_size(void **state) {
    (void)state;
    lks_link *daemon, *worker;
    lks_message_kind kind;
    lks_copy_message sent[LKS_LINK_BACKLOG / 2] = {0}, got = {0};
    uint64_t seed = 3;
    open_pair(&daemon, &worker);
    for (int round = 0; round < 200; round++) {
        for (lks_copy_message *one = sent; one < sent + LKS_COUNT(sent); one++) {
            for (uint32_t left = 1 + random_below(&seed, 1u << random_below(&seed, 13)); left > 0; left--)
                lks_buffer_append(&one->pages, &(lks_page_copy){(uint32_t)seed, left, 0},
                                  sizeof(lks_page_copy));
            assert_true(lks_link_send(daemon, LKS_MESSAGE_COPY, one, NULL));
        }
        for (lks_copy_message *one = sent; one < sent + LKS_COUNT(sent); one++) {
            assert_int_equal(lks_link_receive(worker, true, &kind, NULL), LKS_LINK_MESSAGE);
            assert_true(lks_link_read(worker, LKS_MESSAGE_COPY, &got, NULL));
            assert_int_equal(got.pages.size, one->pages.size);
            assert_memory_equal(got.pages.data, one->pages.data, got.pages.size);
            lks_buffer_free(&one->pages);
        }
        assert_false(lks_link_poll(worker));
    }
    lks_buffer_free(&got.pages);
    lks_link_close(worker);
    lks_link_close(daemon);
}

/* Polling begins and ends at any point of a message's way. */
static void test_a_polled_link_loses_nothing(void **state) {
    (void)state;
    lks_link *daemon, *worker;
    lks_message_kind kind;
    lks_copy_message sent = {0}, got = {0};
    uint64_t seed = 4;
    open_pair(&daemon, &worker);
    for (uint32_t round = 0; round < 2000; round++) {
        lks_buffer_truncate(&sent.pages, 0);
        for (uint32_t left = 1 + random_below(&seed, 1u << random_below(&seed, 16)); left > 0; left--)
            lks_buffer_append(&sent.pages, &(lks_page_copy){round, left, 0}, sizeof(lks_page_copy));
        lks_link_set_polled(worker, random_below(&seed, 2));
        assert_true(lks_link_send(daemon, LKS_MESSAGE_COPY, &sent, NULL));
        lks_link_set_polled(worker, random_below(&seed, 2));
        bool waits = random_below(&seed, 3) == 0;
        while (!waits && !lks_link_poll(worker))
            sched_yield();
        assert_int_equal(lks_link_receive(worker, waits, &kind, NULL), LKS_LINK_MESSAGE);
        assert_true(lks_link_read(worker, LKS_MESSAGE_COPY, &got, NULL));
        assert_int_equal(got.pages.size, sent.pages.size);
        assert_memory_equal(got.pages.data, sent.pages.data, got.pages.size);
        assert_false(lks_link_poll(worker));
    }
    lks_buffer_free(&sent.pages);
    lks_buffer_free(&got.pages);
    lks_link_close(worker);
    lks_link_close(daemon);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_kind_survives_a_round_trip),
        cmocka_unit_test(test_cut_and_scrambled_messages),
        cmocka_unit_test(test_named_damage),
        cmocka_unit_test(test_a_link_keeps_order_without_its_folder),
        cmocka_unit_test(test_a_link_parts_messages_of_any_size),
        cmocka_unit_test(test_a_polled_link_loses_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
