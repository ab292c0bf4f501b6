/* Python's string and number literals. */
#include "daemon/text/jinja/lexer.h"
#include "daemon/text/jinja/print.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

static int digit_at(const jtext *source, size_t offset) {
    char byte = lks_j_byte_at(source, offset);
    if (byte >= '0' && byte <= '9')
        return byte - '0';
    int letter = byte | 0x20;
    return letter >= 'a' && letter <= 'z' ? letter - 'a' + 10 : INT32_MAX;
}

size_t lks_j_scan_digits(const jtext *source, size_t *offset, int base) {
    for (size_t count = 0;; count++) {
        size_t at = *offset + (count && lks_j_byte_at(source, *offset) == '_');
        if (digit_at(source, at) >= base)
            return count;
        *offset = at + 1;
    }
}

static bool scan_exponent(const jtext *source, size_t *offset) {
    char sign = lks_j_byte_at(source, *offset + 1);
    size_t at = *offset + 1 + (sign == '+' || sign == '-');
    if ((lks_j_byte_at(source, *offset) | 0x20) != 'e' || !lks_j_scan_digits(source, &at, 10))
        return false;
    *offset = at;
    return true;
}

bool lks_j_scan_decimal(const jtext *source, size_t *offset) {
    size_t digits = lks_j_scan_digits(source, offset, 10);
    if (lks_j_byte_at(source, *offset) == '.') {
        ++*offset;
        digits += lks_j_scan_digits(source, offset, 10);
    }
    scan_exponent(source, offset);
    return digits > 0;
}

int64_t lks_j_digits_value(jcontext *c, const jtext *source, size_t from, size_t to, int base) {
    int64_t value = 0;
    for (size_t at = from; at < to; at++)
        if (source->bytes[at] != '_' && (__builtin_mul_overflow(value, base, &value) ||
                                         __builtin_add_overflow(value, digit_at(source, at), &value)))
            lks_j_unsupported(c, "%.*s does not fit a 64-bit integer",
                              J_SHOW(lks_j_substring(c, source, from, to)));
    return value;
}

double lks_j_decimal_value(jcontext *c, const jtext *source, size_t from, size_t to) {
    char *plain = lks_j_allocate(c, to - from + 1, 1);
    size_t size = 0;
    for (size_t at = from; at < to; at++)
        if (source->bytes[at] != '_')
            plain[size++] = source->bytes[at];
    plain[size] = '\0';
    return strtod(plain, NULL);
}

int lks_j_base_prefix(const jtext *source, size_t offset) {
    switch (lks_j_byte_at(source, offset) == '0' ? lks_j_byte_at(source, offset + 1) | 0x20 : 0) {
    case 'b':
        return 2;
    case 'o':
        return 8;
    case 'x':
        return 16;
    default:
        return 0;
    }
}

static jvalue lex_number(jcontext *c, const jtext *source, size_t *offset) {
    size_t start = *offset;
    int base = lks_j_base_prefix(source, start);
    size_t end = start + 2 + (lks_j_byte_at(source, start + 2) == '_');
    if (base && lks_j_scan_digits(source, &end, base)) {
        *offset = end;
        return lks_j_int(lks_j_digits_value(c, source, start + 2, end, base));
    }
    lks_j_scan_digits(source, offset, 10);
    end = *offset;
    if (source->bytes[start - 1] != '.') { /* a.0.1 is two subscripts */
        if (lks_j_byte_at(source, end) == '.' && digit_at(source, end + 1) < 10) {
            ++*offset;
            lks_j_scan_digits(source, offset, 10);
        }
        if (scan_exponent(source, offset) || *offset > end)
            return lks_j_float(lks_j_decimal_value(c, source, start, *offset));
    }
    int64_t value = lks_j_digits_value(c, source, start, end, 10);
    if (value && source->bytes[start] == '0')
        lks_j_syntax_error(c, "an integer starts with 0");
    return lks_j_int(value);
}

static void write_coded_char(jcontext *c, const jtext *source, size_t *offset, int base, int most) {
    int64_t code = 0;
    int count = 0;
    for (; count < most && digit_at(source, *offset) < base; count++)
        code = code * base + digit_at(source, (*offset)++);
    if ((base == 16 && count < most) || code > 0x10FFFF)
        lks_j_syntax_error(c, "a string has a bad escape");
    if (!utf8proc_codepoint_valid((int32_t)code))
        lks_j_unsupported(c, "a surrogate in a string is not supported");
    lks_j_write_char(c, (int32_t)code, false);
}

/* *offset is just past the backslash. */
static void write_escape(jcontext *c, const jtext *source, size_t *offset) {
    static const char letters[] = "abfnrtv\\'\"";
    static const char meanings[] = "\a\b\f\n\r\t\v\\'\"";
    if (digit_at(source, *offset) < 8) {
        write_coded_char(c, source, offset, 8, 3);
        return;
    }
    int32_t code = lks_j_next_char(source, offset);
    const char *letter = code > 0 && code < 0x80 ? strchr(letters, code) : NULL;
    char scratch[J_ESCAPE_BYTES];
    if (letter) {
        lks_j_write_char(c, meanings[letter - letters], false);
    } else if (code == 'x') {
        write_coded_char(c, source, offset, 16, 2);
    } else if (code == 'u' || code == 'U') {
        write_coded_char(c, source, offset, 16, code == 'u' ? 4 : 8);
    } else if (code == 'N') {
        lks_j_unsupported(c, "the escape \\N is not supported");
    } else if (code >= 0x80) { /* Jinja spells such characters out before it decodes the escapes. */
        lks_j_write_word(c, lks_j_hex_escape(code, scratch), false);
    } else if (code != '\n') {
        lks_j_write_part(c, source, *offset - 2, *offset);
    }
}

static jvalue lex_string(jcontext *c, const jtext *source, size_t *offset) {
    char quote = source->bytes[(*offset)++];
    size_t start = c->output.size;
    while (*offset < source->size) {
        char byte = source->bytes[(*offset)++];
        if (byte == quote)
            return lks_j_string(lks_j_take(c, start));
        if (byte == '\\' && *offset < source->size)
            write_escape(c, source, offset);
        else
            lks_j_write_bytes(c, &byte, 1, false);
    }
    lks_j_syntax_error(c, "a string is not closed");
}

jvalue lks_j_lex_literal(jcontext *c, const jtext *source, size_t *offset) {
    char first = lks_j_byte_at(source, *offset);
    if (first == '"' || first == '\'')
        return lex_string(c, source, offset);
    return digit_at(source, *offset) < 10 ? lex_number(c, source, offset) : (jvalue){0};
}
