/* `format % values` and `format.format(values)`. */
#include "daemon/text/jinja/print.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { MAX_FLOAT_PRECISION = 100, NUMBER_STEPS = 200 };

typedef struct {
    jcontext *c;
    const jtext *format;
    size_t at;
    bool untrusted; /* an untrusted format makes all the padding and digits that it asks for untrusted */
} reader;

typedef struct {
    int32_t fill;
    char align; /* one of < > ^ =, or 0 for the type's own way */
    char sign;  /* what goes before a number that is not negative, or 0 */
    char type;
    int64_t width, precision; /* -1 if not given */
} field;

/* Takes the next byte if it is among the choices, or returns 0. */
static char take_any(reader *r, const char *choices) {
    if (r->at >= r->format->size || !r->format->bytes[r->at] || !strchr(choices, r->format->bytes[r->at]))
        return 0;
    return r->format->bytes[r->at++];
}

static int64_t take_number(reader *r) {
    int64_t number = -1;
    for (char digit = 0; (digit = take_any(r, "0123456789")) != 0;) {
        number = (number < 0 ? 0 : number * 10) + digit - '0';
        if (number > INT32_MAX)
            lks_j_invalid(r->c, "a number in a format is too large");
    }
    return number;
}

static void take_sizes(reader *r, field *f) {
    f->width = take_number(r);
    f->precision = -1;
    if (take_any(r, ".")) {
        int64_t precision = take_number(r);
        f->precision = precision < 0 ? 0 : precision;
    }
}

/* Moves to the first of the stops, or to the end, and returns what it passed. */
static const jtext *take_until(reader *r, const char *stops) {
    size_t start = r->at;
    while (r->at < r->format->size && !(r->format->bytes[r->at] && strchr(stops, r->format->bytes[r->at])))
        r->at++;
    return lks_j_substring(r->c, r->format, start, r->at);
}

__attribute__((noreturn)) static void reject(const reader *r) {
    lks_j_unsupported(r->c, "the format '%.*s' is not supported", J_SHOW(r->format));
}

static void write_fill(const reader *r, const field *f, int64_t count) {
    if (count > 0)
        lks_j_need_memory(r->c, (size_t)count, 2);
    for (int64_t i = 0; i < count; i++)
        lks_j_write_char(r->c, f->fill, r->untrusted);
}

static void write_padded(const reader *r, const field *f, const jtext *text, size_t sign_size) {
    int64_t padding = f->width - (int64_t)text->length;
    int64_t before = f->align == '^' ? padding / 2 : padding * (f->align != '<');
    size_t lead = f->align == '=' ? sign_size : 0;
    lks_j_write_part(r->c, text, 0, lead);
    write_fill(r, f, before);
    lks_j_write_part(r->c, text, lead, text->size);
    write_fill(r, f, padding - before);
}

static void write_text_field(const reader *r, const field *f, const jtext *text) {
    if (f->precision >= 0 && (size_t)f->precision < text->length)
        text = lks_j_substring(r->c, text, 0, lks_j_offset_of(r->c, text, (size_t)f->precision));
    write_padded(r, f, text, 0);
}

static void write_number_field(const reader *r, const field *f, jvalue value) {
    lks_j_need_defined(r->c, value);
    bool whole = strchr("dxXo", f->type) != NULL;
    if (whole ? !lks_j_is_integer(value) : !lks_j_is_number(value))
        lks_j_invalid(r->c, "the format '%c' cannot take %s", f->type, lks_j_kind_name(value.kind));
    if (f->precision > MAX_FLOAT_PRECISION)
        reject(r);
    lks_j_spend(r->c, NUMBER_STEPS);
    double real = lks_j_real(value);
    char shown[512] = {f->sign};
    if (signbit(real) && !isnan(real))
        shown[0] = '-';
    size_t sign_size = shown[0] != 0;
    char pattern[] = {'%', '.', '*', 'j', f->type, '\0'};
    if (whole) {
        uintmax_t magnitude = value.integer < 0 ? 0 - (uintmax_t)value.integer : (uintmax_t)value.integer;
        pattern[4] = (char)(f->type == 'd' ? 'u' : f->type);
        snprintf(shown + sign_size, sizeof shown - 1, pattern, f->precision > 0 ? (int)f->precision : 1,
                 magnitude);
    } else {
        pattern[3] = 'l';
        snprintf(shown + sign_size, sizeof shown - 1, pattern, (int)f->precision, fabs(real));
    }
    write_padded(r, f, lks_j_text(r->c, shown, strlen(shown), r->untrusted || value.untrusted), sign_size);
}

static const jtext *converted(jcontext *c, char conversion, jvalue value) {
    if (conversion != 'r')
        return lks_j_to_text(c, value);
    size_t start = c->output.size;
    lks_j_write_repr(c, value);
    return lks_j_take(c, start);
}

static void write_percent_field(reader *r, jvalue value) {
    field f = {.fill = ' ', .align = '>'};
    bool zeros = false;
    for (char flag = 0; (flag = take_any(r, "-+ 0")) != 0;) {
        if (flag == '-')
            f.align = '<';
        else if (flag == '0')
            zeros = true;
        else if (f.sign != '+')
            f.sign = flag;
    }
    take_sizes(r, &f);
    f.type = take_any(r, "srdixXofeEgG");
    if (!f.type)
        reject(r);
    if (f.type == 's' || f.type == 'r') {
        write_text_field(r, &f, converted(r->c, f.type, value));
        return;
    }
    if (f.type == 'i')
        f.type = 'd';
    if (f.type == 'd' && value.kind == J_FLOAT)
        value = lks_j_tainted(lks_j_int(lks_j_truncate(r->c, value.real)), value.untrusted);
    if (zeros && f.align == '>') {
        f.align = '=';
        f.fill = '0';
    }
    write_number_field(r, &f, value);
}

static jvalue named_value(const reader *r, const jdict *named, const jtext *name) {
    const jvalue *value = lks_j_dict_find(r->c, named, lks_j_string(name));
    if (!value)
        lks_j_invalid(r->c, "the format has no value for '%.*s'", J_SHOW(name));
    return *value;
}

static jvalue numbered_value(const reader *r, const jlist *values, size_t index) {
    if (index >= values->count)
        lks_j_invalid(r->c, "the format needs more than %zu values", values->count);
    return values->items[index];
}

static reader begin(jcontext *c, const jtext *format) {
    lks_j_spend(c, format->size);
    return (reader){.c = c, .format = format, .untrusted = lks_j_any_untrusted(format)};
}

const jtext *lks_j_format_percent(jcontext *c, const jtext *format, jvalue operand) {
    const jlist *values = operand.kind == J_TUPLE ? operand.list : lks_j_list_view(c, &operand, 1);
    reader r = begin(c, format);
    size_t start = c->output.size;
    size_t used = 0;
    for (lks_j_write(c, take_until(&r, "%")); take_any(&r, "%"); lks_j_write(c, take_until(&r, "%"))) {
        if (take_any(&r, "%")) {
            lks_j_write_part(c, format, r.at - 1, r.at);
        } else if (take_any(&r, "(")) {
            const jtext *name = take_until(&r, ")");
            if (!take_any(&r, ")") || operand.kind != J_DICT)
                lks_j_invalid(c, "a named format needs ')' and a dict");
            write_percent_field(&r, named_value(&r, operand.dict, name));
        } else {
            write_percent_field(&r, numbered_value(&r, values, used++));
        }
    }
    /* Python lets what can be subscripted go unused, since it might have been meant for named fields. */
    bool optional = operand.kind == J_DICT || operand.kind == J_LIST || operand.kind == J_RANGE ||
                    operand.kind == J_UNDEFINED;
    if (used < values->count && !optional)
        lks_j_invalid(c, "the format uses %zu of %zu values", used, values->count);
    return lks_j_take(c, start);
}

static field take_brace_specification(reader *r, bool number) {
    field f = {.fill = ' '};
    reader ahead = *r;
    int32_t fill = r->at < r->format->size ? lks_j_next_char(r->format, &ahead.at) : '}';
    bool filled = fill != '}' && (f.align = take_any(&ahead, "<>^=")) != 0;
    if (filled) {
        f.fill = fill;
        r->at = ahead.at;
    } else {
        f.align = take_any(r, "<>^=");
    }
    f.sign = take_any(r, number ? "+ " : "");
    bool zeros = take_any(r, "0") != 0;
    if (zeros && !filled)
        f.fill = '0';
    if (!f.align && number)
        f.align = zeros ? '=' : '>';
    else if (!f.align)
        f.align = '<';
    take_sizes(r, &f);
    f.type = take_any(r, number ? "dxXofeEgG" : "s");
    return f;
}

static void write_brace_field(reader *r, jvalue value) {
    if (take_any(r, "!")) {
        char conversion = take_any(r, "rs");
        if (!conversion)
            reject(r);
        value = lks_j_string(converted(r->c, conversion, value));
    }
    bool specified = take_any(r, ":") != 0;
    if (take_any(r, "}")) {
        lks_j_write_value(r->c, value);
        return;
    }
    field f = take_brace_specification(r, lks_j_is_number(value));
    if (lks_j_is_integer(value) && !f.type)
        f.type = 'd';
    bool rounds_integer = f.precision >= 0 && f.type && strchr("dxXo", f.type);
    if (!specified || rounds_integer || !take_any(r, "}") || (value.kind != J_STRING && !f.type))
        reject(r);
    if (lks_j_is_number(value))
        write_number_field(r, &f, value);
    else
        write_text_field(r, &f, lks_j_need_string(r->c, value, "a value with this format"));
}

const jtext *lks_j_format_braces(jcontext *c, const jtext *format, const jlist *positional,
                                 const jdict *named) {
    reader r = begin(c, format);
    size_t start = c->output.size;
    size_t used = 0;
    for (lks_j_write(c, take_until(&r, "{}")); r.at < format->size; lks_j_write(c, take_until(&r, "{}"))) {
        char brace[] = {take_any(&r, "{}"), '\0'};
        if (take_any(&r, brace)) {
            lks_j_write_part(c, format, r.at - 1, r.at);
            continue;
        }
        if (brace[0] == '}')
            lks_j_invalid(c, "a format has a single '}'");
        int64_t index = take_number(&r);
        const jtext *name = take_until(&r, index < 0 ? "!:}.[" : "!:}");
        if (name->size && index >= 0)
            reject(&r);
        if (name->size)
            write_brace_field(&r, named_value(&r, named, name));
        else
            write_brace_field(&r, numbered_value(&r, positional, index < 0 ? used++ : (size_t)index));
    }
    return lks_j_take(c, start);
}
