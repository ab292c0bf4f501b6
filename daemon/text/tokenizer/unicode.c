#include "daemon/text/tokenizer/unicode.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "proto/utf8.h"

lks_marked lks_marked_part(lks_marked whole, size_t start, size_t end) {
    return (lks_marked){lks_slice_part(whole.text, start, end), whole.marks ? whole.marks + start : NULL};
}

bool lks_marked_is_untrusted(lks_marked piece) {
    return piece.marks && memchr(piece.marks, 1, piece.text.size);
}

void lks_marked_copy(lks_marked_buffer *out, lks_marked piece) {
    lks_buffer_append(&out->text, piece.text.data, piece.text.size);
    if (piece.marks)
        lks_buffer_append(&out->marks, piece.marks, piece.text.size);
}

void lks_marked_put(lks_marked_buffer *out, lks_slice text, lks_marked origin) {
    lks_buffer_append(&out->text, text.data, text.size);
    char *marks = origin.marks ? lks_buffer_extend(&out->marks, text.size) : NULL;
    if (marks)
        memset(marks, lks_marked_is_untrusted(origin), text.size);
}

void lks_marked_buffer_free(lks_marked_buffer *buffer) {
    lks_buffer_free(&buffer->text);
    lks_buffer_free(&buffer->marks);
}

static size_t run_end(lks_slice text, size_t at, bool ascii) {
    while (at < text.size && ((unsigned char)text.data[at] < 0x80) == ascii)
        at++;
    return at;
}

size_t lks_valid_prefix(lks_slice text) {
    size_t at = run_end(text, 0, true), length = 0;
    while (at < text.size && lks_utf8_next(text.data + at, text.size - at, &length) == LKS_UTF8_VALID)
        at = run_end(text, at + length, true);
    return at;
}

int32_t lks_char_next(lks_slice text, size_t *at) {
    const utf8proc_uint8_t *bytes = (const utf8proc_uint8_t *)text.data + *at;
    int32_t code = bytes[0];
    utf8proc_ssize_t length =
        code < 0x80 ? 1 : utf8proc_iterate(bytes, (utf8proc_ssize_t)(text.size - *at), &code);
    *at += length > 0 ? (size_t)length : 1;
    return code;
}

int32_t lks_char_previous(lks_slice text, size_t *at) {
    do
        --*at;
    while (*at > 0 && ((unsigned char)text.data[*at] & 0xC0) == 0x80);
    size_t start = *at;
    return lks_char_next(text, &start);
}

lks_slice lks_char_encode(int32_t code, char storage[4]) {
    return (lks_slice){storage, (size_t)utf8proc_encode_char(code, (utf8proc_uint8_t *)storage)};
}

bool lks_char_is_space(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool lks_char_is_word(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    bool joiner = code == 0x200C || code == 0x200D;
    bool enclosed_letter = (code >= 0x24B6 && code <= 0x24E9) || (code >= 0x1F130 && code <= 0x1F149) ||
                           (code >= 0x1F150 && code <= 0x1F169) || (code >= 0x1F170 && code <= 0x1F189);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || joiner || enclosed_letter;
}

/* Printable Latin-1 stands for itself. Bytes 00-20, 7F-A0 and AD take the codes from U+0100 in turn. */
int32_t lks_byte_to_char(unsigned char byte) {
    if (byte <= 0x20)
        return 0x100 + byte;
    if (byte >= 0x7F && byte <= 0xA0)
        return 0x121 + (byte - 0x7F);
    return byte == 0xAD ? 0x143 : byte;
}

int lks_char_to_byte(int32_t code) {
    if (code < 0 || code >= LKS_BYTE_ALPHABET_END)
        return -1;
    if (code < 0x100)
        return lks_byte_to_char((unsigned char)code) == code ? code : -1;
    if (code <= 0x120)
        return code - 0x100;
    return code == 0x143 ? 0xAD : 0x7F + (code - 0x121);
}

/* ---- Normal forms. utf8proc supplies the data, but its own pass cannot carry marks along and takes
 * quadratic time to order a long run of accents. ---- */

typedef struct {
    size_t position; /* keeps the sort stable */
    int32_t code;
    uint8_t combining_class;
    char mark;
} letter;

static bool decompose(lks_marked in, bool compatible, lks_buffer *letters) {
    utf8proc_option_t options = compatible ? UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT : UTF8PROC_DECOMPOSE;
    for (size_t at = 0; at < in.text.size;) {
        size_t start = at;
        int32_t parts[32]; /* the longest decomposition has 18 */
        utf8proc_ssize_t n =
            utf8proc_decompose_char(lks_char_next(in.text, &at), parts, LKS_COUNT(parts), options, NULL);
        char mark = (char)lks_marked_is_untrusted(lks_marked_part(in, start, at));
        for (utf8proc_ssize_t i = 0; i < n; i++) {
            letter part = {letters->size, parts[i], (uint8_t)utf8proc_get_property(parts[i])->combining_class,
                           mark};
            lks_buffer_append(letters, &part, sizeof part);
        }
    }
    return !letters->failed;
}

static int by_class(const void *left, const void *right) {
    const letter *a = left, *b = right;
    if (a->combining_class != b->combining_class)
        return a->combining_class - b->combining_class;
    return (a->position > b->position) - (a->position < b->position);
}

static void order_accents(letter *letters, size_t n) {
    for (size_t start = 0, end = 0; start < n; start = ++end) {
        while (end < n && letters[end].combining_class != 0)
            end++;
        if (end - start > 1)
            qsort(letters + start, end - start, sizeof *letters, by_class);
    }
}

static bool absorb(letter *base, const letter *next) {
    int32_t pair[2] = {base->code, next->code};
    /* utf8proc 2.8 takes the vowel U+11A7 for an empty final consonant, and loses it. */
    if (next->code == 0x11A7 || utf8proc_normalize_utf32(pair, 2, UTF8PROC_COMPOSE | UTF8PROC_STABLE) != 1)
        return false;
    base->code = pair[0];
    base->mark = (char)(base->mark | next->mark);
    return true;
}

static size_t compose(letter *letters, size_t n) {
    letter *base = NULL;
    size_t kept = 0;
    for (size_t i = 0; i < n; i++) {
        bool reaches = base && (base == &letters[kept - 1] ||
                                letters[kept - 1].combining_class < letters[i].combining_class);
        if (reaches && absorb(base, &letters[i]))
            continue;
        letters[kept] = letters[i];
        if (letters[kept].combining_class == 0)
            base = &letters[kept];
        kept++;
    }
    return kept;
}

static void normalize_run(lks_marked in, bool compatible, bool composed, lks_buffer *scratch,
                          lks_marked_buffer *out) {
    lks_buffer_truncate(scratch, 0);
    if (!decompose(in, compatible, scratch))
        return;
    letter *letters = (void *)scratch->data;
    size_t n = scratch->size / sizeof *letters;
    order_accents(letters, n);
    if (composed)
        n = compose(letters, n);
    for (size_t i = 0; i < n; i++) {
        char storage[4];
        lks_marked origin = {{"?", 1}, in.marks ? &letters[i].mark : NULL};
        lks_marked_put(out, lks_char_encode(letters[i].code, storage), origin);
    }
}

/* ASCII is normal and joins nothing before it, so only the last character of a run of it needs a look. */
bool lks_normal_form(lks_marked in, bool compatible, bool composed, lks_marked_buffer *out) {
    lks_buffer scratch = {0};
    for (size_t at = 0, end = 0; at < in.text.size; at = end) {
        size_t plain = run_end(in.text, at, true);
        end = run_end(in.text, plain, false);
        if (plain > at && plain < end)
            plain--;
        lks_marked_copy(out, lks_marked_part(in, at, plain));
        normalize_run(lks_marked_part(in, plain, end), compatible, composed, &scratch, out);
    }
    bool ok = !scratch.failed;
    lks_buffer_free(&scratch);
    return ok;
}
