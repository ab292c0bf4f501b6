#include "daemon/text/jinja/print.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { NUMBER_BYTES = 48, FLOAT_STEPS = 100 };

/* Writes the fewest digits that read back as real, and returns the power of ten of the first. */
static int shortest_digits(double real, char digits[NUMBER_BYTES]) {
    char *exponent = NULL;
    for (int count = real < DBL_MIN ? 1 : DBL_DIG;; count++) {
        snprintf(digits, NUMBER_BYTES, "%#.*e", count - 1, real);
        exponent = digits + count + 1;
        if (strtod(digits, NULL) == real)
            break;
        /* The gap above a power of two is the wider one, so the next number up may do. */
        if (exponent[-1] >= '0' && exponent[-1] < '9') {
            exponent[-1]++;
            if (strtod(digits, NULL) == real)
                break;
        }
    }
    int power = (int)strtol(exponent + 1, NULL, 10);
    while (exponent[-1] == '0')
        exponent--;
    *exponent = '\0';
    memmove(digits + 1, digits + 2, strlen(digits + 2) + 1);
    return power;
}

static void write_float(jcontext *c, double real, bool untrusted) {
    static const char zeros[] = "0000000000000000";
    /* A subnormal number is tried with every count of digits. */
    lks_j_spend(c, fpclassify(real) == FP_SUBNORMAL ? DBL_DIG * FLOAT_STEPS : FLOAT_STEPS);
    if (signbit(real) && !isnan(real))
        lks_j_write_word(c, "-", untrusted);
    if (!isfinite(real)) {
        lks_j_write_word(c, isnan(real) ? "nan" : "inf", untrusted);
        return;
    }
    char digits[NUMBER_BYTES];
    char shown[2 * NUMBER_BYTES];
    int power = shortest_digits(fabs(real), digits);
    int count = (int)strlen(digits);
    if (power < -4 || power >= 16)
        snprintf(shown, sizeof shown, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1, power);
    else if (power < 0)
        snprintf(shown, sizeof shown, "0.%.*s%s", -power - 1, zeros, digits);
    else if (count <= power + 1)
        snprintf(shown, sizeof shown, "%s%.*s.0", digits, power + 1 - count, zeros);
    else
        snprintf(shown, sizeof shown, "%.*s.%s", power + 1, digits, digits + power + 1);
    lks_j_write_word(c, shown, untrusted);
}

void lks_j_write_escaped(jcontext *c, const jtext *text, jescaper *escaper) {
    size_t written = 0;
    lks_j_spend(c, text->length / 2);
    for (size_t at = 0, next = 0; at < text->size; at = next) {
        char scratch[J_ESCAPE_BYTES];
        const char *escape = escaper(lks_j_next_char(text, &next), scratch);
        if (escape) {
            lks_j_write_part(c, text, written, at);
            lks_j_write_word(c, escape, lks_j_untrusted_at(text, at));
            written = next;
        }
    }
    lks_j_write_part(c, text, written, text->size);
}

const char *lks_j_hex_escape(int32_t code, char scratch[J_ESCAPE_BYTES]) {
    if (code < 0x100)
        snprintf(scratch, J_ESCAPE_BYTES, "\\x%02x", (unsigned)code);
    else
        snprintf(scratch, J_ESCAPE_BYTES, code < 0x10000 ? "\\u%04x" : "\\U%08x", (unsigned)code);
    return scratch;
}

const char *lks_j_short_escape(int32_t code, const char *choices, char scratch[J_ESCAPE_BYTES]) {
    if (code <= 0 || code > '\\' || !strchr(choices, code))
        return NULL;
    scratch[0] = '\\';
    scratch[1] = (char)(code >= '\b' && code <= '\r' ? "btnvfr"[code - '\b'] : code);
    scratch[2] = '\0';
    return scratch;
}

static const char *escape_in_double_quotes(int32_t code, char scratch[J_ESCAPE_BYTES]) {
    if (lks_j_short_escape(code, "\\\n\r\t", scratch))
        return scratch;
    /* Letters, marks, numbers, punctuation and symbols are printable. */
    utf8proc_category_t category = utf8proc_category(code);
    bool printable = code == ' ' || (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_SO);
    return printable ? NULL : lks_j_hex_escape(code, scratch);
}

static const char *escape_in_single_quotes(int32_t code, char scratch[J_ESCAPE_BYTES]) {
    return code == '\'' ? "\\'" : escape_in_double_quotes(code, scratch);
}

static void write_quoted(jcontext *c, jvalue value) {
    const jtext *text = value.text;
    bool double_quotes = memchr(text->bytes, '\'', text->size) && !memchr(text->bytes, '"', text->size);
    bool untrusted = value.untrusted || lks_j_any_untrusted(text);
    lks_j_write_word(c, value.markup ? "Markup(" : "", untrusted);
    lks_j_write_word(c, double_quotes ? "\"" : "'", untrusted);
    lks_j_write_escaped(c, text, double_quotes ? escape_in_double_quotes : escape_in_single_quotes);
    lks_j_write_word(c, double_quotes ? "\"" : "'", untrusted);
    lks_j_write_word(c, value.markup ? ")" : "", untrusted);
}

static void write_items(jcontext *c, jvalue value, const char *open, const char *close) {
    lks_j_write_word(c, open, value.untrusted);
    for (size_t i = 0; i < value.list->count; i++) {
        lks_j_write_word(c, i ? ", " : "", value.untrusted);
        lks_j_write_repr(c, value.list->items[i]);
    }
    lks_j_write_word(c, close, value.untrusted);
}

static void write_entries(jcontext *c, jvalue value, const char *open, const char *close) {
    lks_j_write_word(c, open, value.untrusted);
    for (size_t i = 0; i < value.dict->count; i++) {
        lks_j_write_word(c, i ? ", " : "", value.untrusted);
        lks_j_write_repr(c, value.dict->entries[i].key);
        lks_j_write_word(c, ": ", value.untrusted);
        lks_j_write_repr(c, value.dict->entries[i].value);
    }
    lks_j_write_word(c, close, value.untrusted);
}

static void write_integer(jcontext *c, jvalue value) {
    char shown[NUMBER_BYTES];
    snprintf(shown, sizeof shown, "%" PRId64, value.integer);
    lks_j_spend(c, 4);
    lks_j_write_word(c, shown, value.untrusted);
}

void lks_j_write_repr(jcontext *c, jvalue value) {
    lks_j_enter(c);
    switch (value.kind) {
    case J_UNDEFINED:
        lks_j_write_word(c, "Undefined", false);
        break;
    case J_NONE:
        lks_j_write_word(c, "None", value.untrusted);
        break;
    case J_BOOL:
        lks_j_write_word(c, value.integer ? "True" : "False", value.untrusted);
        break;
    case J_INT:
        write_integer(c, value);
        break;
    case J_FLOAT:
        write_float(c, value.real, value.untrusted);
        break;
    case J_STRING:
        write_quoted(c, value);
        break;
    case J_LIST:
        write_items(c, value, "[", "]");
        break;
    case J_TUPLE:
        write_items(c, value, "(", value.list->count == 1 ? ",)" : ")");
        break;
    case J_KEYS:
    case J_VALUES:
    case J_ITEMS:
        lks_j_write_word(c, lks_j_kind_name(value.kind), value.untrusted);
        write_items(c, value, "([", "])");
        break;
    case J_DICT:
        write_entries(c, value, "{", "}");
        break;
    case J_NAMESPACE:
        write_entries(c, value, "<Namespace {", "}>");
        break;
    default:
        lks_j_unsupported(c, "printing a %s is not supported", lks_j_kind_name(value.kind));
    }
    lks_j_leave(c);
}

void lks_j_write_value(jcontext *c, jvalue value) {
    if (value.kind == J_STRING)
        lks_j_write(c, value.text);
    else if (value.kind != J_UNDEFINED)
        lks_j_write_repr(c, value);
}

const jtext *lks_j_to_text(jcontext *c, jvalue value) {
    if (value.kind == J_STRING)
        return value.text;
    size_t start = c->output.size;
    lks_j_write_value(c, value);
    return lks_j_take(c, start);
}

const jtext *lks_j_indentation(jcontext *c, jvalue width) {
    static const jtext space = J_LITERAL(" ");
    if (width.kind == J_STRING)
        return width.text;
    size_t start = c->output.size;
    lks_j_write_repeated(c, &space, lks_j_need_int(c, width, "the indentation"));
    return lks_j_take(c, start);
}

static const char *escape_html(int32_t code, char scratch[J_ESCAPE_BYTES]) {
    switch (code) {
    case '&':
        return "&amp;";
    case '<':
        return "&lt;";
    case '>':
        return "&gt;";
    case '"':
    case '\'':
        snprintf(scratch, J_ESCAPE_BYTES, "&#%d;", code);
        return scratch;
    default:
        return NULL;
    }
}

jvalue lks_j_escape(jcontext *c, jvalue value) {
    if (value.markup)
        return value;
    size_t start = c->output.size;
    lks_j_write_escaped(c, lks_j_to_text(c, value), escape_html);
    return (jvalue){.kind = J_STRING, .markup = true, .text = lks_j_take(c, start)};
}
