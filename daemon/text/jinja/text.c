#include "daemon/text/jinja/text.h"

#include <string.h>
#include <utf8proc.h>

/* Strings are views of [begin, end), which only ever widens, so none of them sees a change. */
struct jstore {
    char *bytes, *marks;
    size_t begin, end, capacity;
};

static bool starts_char(char byte) {
    return ((unsigned char)byte & 0xC0) != 0x80;
}

static size_t count_chars(jcontext *c, const char *bytes, size_t size) {
    lks_j_spend_bytes(c, size);
    size_t count = 0;
    for (size_t i = 0; i < size; i++)
        count += starts_char(bytes[i]);
    return count;
}

static const jtext *keep(jcontext *c, jtext text) {
    return lks_j_duplicate(c, &text, sizeof text);
}

const jtext *lks_j_text(jcontext *c, const char *bytes, size_t size, bool untrusted) {
    return keep(
        c,
        (jtext){.bytes = bytes, .size = size, .length = count_chars(c, bytes, size), .untrusted = untrusted});
}

const jtext *lks_j_substring(jcontext *c, const jtext *text, size_t from, size_t to) {
    jtext part = *text;
    part.bytes += from;
    part.marks = text->marks ? text->marks + from : NULL;
    part.size = to - from;
    if (text->length == text->size)
        part.length = part.size;
    else if (part.size < text->size / 2)
        part.length = count_chars(c, part.bytes, part.size);
    else
        part.length -= count_chars(c, text->bytes, from) + count_chars(c, text->bytes + to, text->size - to);
    return keep(c, part);
}

static void copy_marks(char *marks, const jtext *text, size_t from, size_t to) {
    if (text->marks)
        memcpy(marks, text->marks + from, to - from);
    else
        memset(marks, text->untrusted, to - from);
}

static void place(jcontext *c, jstore *store, size_t offset, const jtext *text) {
    lks_j_spend_bytes(c, text->size);
    memcpy(store->bytes + offset, text->bytes, text->size);
    copy_marks(store->marks + offset, text, 0, text->size);
}

static jstore *new_store(jcontext *c, size_t size, bool growing) {
    size_t slack = 16 + (growing ? size / 2 : 0);
    jstore store = {.begin = slack, .end = slack + size, .capacity = size + 2 * slack};
    store.bytes = lks_j_allocate(c, store.capacity, 2);
    store.marks = store.bytes + store.capacity;
    return lks_j_duplicate(c, &store, sizeof store);
}

const jtext *lks_j_concatenate(jcontext *c, const jtext *left, const jtext *right) {
    if (!left->size || !right->size)
        return left->size ? left : right;
    size_t size = left->size + right->size;
    size_t start = 0;
    jstore *store = left->size >= right->size ? left->store : right->store;
    if (store && store == left->store && left->bytes + left->size == store->bytes + store->end &&
        right->size <= store->capacity - store->end) {
        start = store->end - left->size;
        place(c, store, store->end, right);
        store->end += right->size;
    } else if (store && store == right->store && right->bytes == store->bytes + store->begin &&
               left->size <= store->begin) {
        store->begin -= left->size;
        start = store->begin;
        place(c, store, start, left);
    } else {
        store = new_store(c, size, store != NULL);
        start = store->begin;
        place(c, store, start, left);
        place(c, store, start + left->size, right);
    }
    return keep(c, (jtext){.bytes = store->bytes + start,
                           .marks = store->marks + start,
                           .size = size,
                           .length = left->length + right->length,
                           .store = store});
}

bool lks_j_text_is(const jtext *text, const char *word) {
    if (text->size && text->bytes[0] != word[0])
        return false;
    return strlen(word) == text->size && memcmp(text->bytes, word, text->size) == 0;
}

bool lks_j_text_among(const jtext *text, const char *words) {
    for (const char *end = NULL; (end = strchr(words, ' ')) != NULL; words = end + 1)
        if ((size_t)(end - words) == text->size && memcmp(text->bytes, words, text->size) == 0)
            return true;
    return false;
}

int lks_j_text_compare(jcontext *c, const jtext *a, const jtext *b) {
    /* In pieces, so that long strings which differ early pay little. */
    const size_t piece = 256;
    size_t common = a->size < b->size ? a->size : b->size;
    for (size_t at = 0; at < common && a->bytes != b->bytes; at += piece) {
        int order = memcmp(a->bytes + at, b->bytes + at, common - at < piece ? common - at : piece);
        if (order)
            return order;
        lks_j_spend(c, 1);
    }
    return (a->size > b->size) - (a->size < b->size);
}

bool lks_j_untrusted_at(const jtext *text, size_t offset) {
    return text->marks ? text->marks[offset] != 0 : text->untrusted;
}

bool lks_j_any_untrusted(const jtext *text) {
    return text->marks ? memchr(text->marks, 1, text->size) != NULL : text->untrusted;
}

char lks_j_byte_at(const jtext *text, size_t offset) {
    return (char)(offset < text->size ? text->bytes[offset] : '\0');
}

int32_t lks_j_next_char(const jtext *text, size_t *offset) {
    const utf8proc_uint8_t *at = (const utf8proc_uint8_t *)text->bytes + *offset;
    int32_t code = *at;
    utf8proc_ssize_t size =
        code < 0x80 ? 1 : utf8proc_iterate(at, (utf8proc_ssize_t)(text->size - *offset), &code);
    *offset += size > 0 ? (size_t)size : 1;
    return code;
}

size_t lks_j_previous_offset(const jtext *text, size_t offset) {
    do
        offset--;
    while (offset && !starts_char(text->bytes[offset]));
    return offset;
}

size_t lks_j_offset_of(jcontext *c, const jtext *text, size_t index) {
    if (text->length == text->size)
        return index;
    bool forwards = index <= text->length / 2;
    size_t distance = forwards ? index : text->length - index;
    size_t offset = forwards ? 0 : text->size;
    lks_j_spend(c, distance / 4);
    for (; distance; distance--) {
        if (forwards)
            lks_j_next_char(text, &offset);
        else
            offset = lks_j_previous_offset(text, offset);
    }
    return offset;
}

bool lks_j_is_space(int32_t code) {
    if (code < 0x80)
        return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ');
    return code == 0x85 || code == 0xA0 || code == 0x1680 || (code >= 0x2000 && code <= 0x200A) ||
           code == 0x2028 || code == 0x2029 || code == 0x202F || code == 0x205F || code == 0x3000;
}

size_t lks_j_skip_space(const jtext *text, size_t offset) {
    for (size_t next = offset; next < text->size && lks_j_is_space(lks_j_next_char(text, &next));)
        offset = next;
    return offset;
}

size_t lks_j_skip_space_back(const jtext *text, size_t offset) {
    while (offset) {
        size_t before = lks_j_previous_offset(text, offset);
        if (!lks_j_is_space(lks_j_next_char(text, &(size_t){before})))
            break;
        offset = before;
    }
    return offset;
}

size_t lks_j_find(jcontext *c, const jtext *text, size_t from, size_t to, const jtext *needle) {
    const char *found = memmem(text->bytes + from, to - from, needle->bytes, needle->size);
    lks_j_spend_bytes(c, (found ? (size_t)(found - text->bytes) + needle->size : to) - from);
    return found ? (size_t)(found - text->bytes) : J_NOT_FOUND;
}

size_t lks_j_find_last(jcontext *c, const jtext *text, size_t from, size_t to, const jtext *needle) {
    for (size_t end = to; end - from >= needle->size; end--) {
        jtext window = {.bytes = text->bytes + end - needle->size, .size = needle->size};
        lks_j_spend(c, 1);
        if (lks_j_text_compare(c, &window, needle) == 0)
            return end - needle->size;
    }
    return J_NOT_FOUND;
}

void lks_j_write_part(jcontext *c, const jtext *text, size_t from, size_t to) {
    if (from == to)
        return;
    lks_j_need_memory(c, to - from, 2);
    lks_j_spend_bytes(c, to - from);
    char *marks = lks_buffer_extend(&c->marks, to - from);
    if (!marks || !lks_buffer_append(&c->output, text->bytes + from, to - from))
        lks_j_fail(c, LKS_ENOMEM, "no host memory for %zu bytes of text", c->output.size + to - from);
    copy_marks(marks, text, from, to);
}

void lks_j_write(jcontext *c, const jtext *text) {
    lks_j_write_part(c, text, 0, text->size);
}

void lks_j_write_bytes(jcontext *c, const char *bytes, size_t size, bool untrusted) {
    lks_j_write(c, &(jtext){.bytes = bytes, .size = size, .untrusted = untrusted});
}

void lks_j_write_word(jcontext *c, const char *word, bool untrusted) {
    lks_j_write_bytes(c, word, strlen(word), untrusted);
}

void lks_j_write_char(jcontext *c, int32_t code, bool untrusted) {
    utf8proc_uint8_t bytes[4];
    size_t size = (size_t)utf8proc_encode_char(code, bytes);
    lks_j_write_bytes(c, (const char *)bytes, size, untrusted);
}

void lks_j_write_repeated(jcontext *c, const jtext *text, int64_t times) {
    if (times <= 0 || !text->size)
        return;
    lks_j_need_memory(c, (size_t)times, 2 * text->size);
    while (times--)
        lks_j_write(c, text);
}

const jtext *lks_j_take(jcontext *c, size_t start) {
    static const jtext empty = J_LITERAL("");
    size_t size = c->output.size - start;
    if (!size)
        return &empty;
    const char *marks = c->marks.data + start;
    jtext text = {
        .bytes = lks_j_duplicate(c, c->output.data + start, size), .size = size, .untrusted = marks[0] != 0};
    text.length = count_chars(c, text.bytes, size);
    if (memchr(marks, !marks[0], size))
        text.marks = lks_j_duplicate(c, marks, size);
    lks_buffer_truncate(&c->output, start);
    lks_buffer_truncate(&c->marks, start);
    return keep(c, text);
}
