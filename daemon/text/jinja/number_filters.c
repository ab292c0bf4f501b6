/* The filters that give numbers. A number read from untrusted text is untrusted. */
#include "daemon/text/jinja/builtins.h"
#include "daemon/text/jinja/lexer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Returns the text without the space around it and its sign. */
static const jtext *unsigned_part(jcontext *c, jvalue string, bool *negative) {
    const jtext *text = lks_j_strip(c, &(jcall){.self = string, .variant = J_LEFT | J_RIGHT}).text;
    lks_j_spend(c, string.text->size);
    *negative = lks_j_byte_at(text, 0) == '-';
    return lks_j_substring(c, text, *negative || lks_j_byte_at(text, 0) == '+', text->size);
}

/* Python's float(), or an absent value. */
static jvalue as_float(jcontext *c, jvalue value) {
    lks_j_need_defined(c, value);
    if (lks_j_is_number(value))
        return lks_j_tainted(lks_j_float(lks_j_real(value)), value.untrusted);
    if (value.kind != J_STRING)
        return (jvalue){0};
    bool negative = false;
    const jtext *text = unsigned_part(c, value, &negative);
    size_t end = 0;
    if (!(lks_j_scan_decimal(text, &end) && end == text->size) &&
        !(text->size <= 8 && lks_j_text_among(lks_j_change_case(c, text, J_LOWER), "inf infinity nan ")))
        return (jvalue){0};
    double real = lks_j_decimal_value(c, text, 0, text->size);
    return lks_j_tainted(lks_j_float(negative ? -real : real), lks_j_any_untrusted(value.text));
}

static jvalue to_float(jcontext *c, const jcall *call) {
    jvalue real = as_float(c, call->self);
    if (real.kind != J_ABSENT)
        return real;
    return call->given[0].kind == J_ABSENT ? lks_j_float(0) : call->given[0];
}

static jvalue parse_integer(jcontext *c, jvalue string, int64_t base) {
    bool negative = false;
    const jtext *text = unsigned_part(c, string, &negative);
    size_t start = lks_j_base_prefix(text, 0) == base ? 2 : 0;
    size_t end = start;
    if (base < 2 || base > 36 || !lks_j_scan_digits(text, &end, (int)base) || end < text->size)
        return (jvalue){0};
    int64_t integer = lks_j_digits_value(c, text, start, end, (int)base);
    return lks_j_tainted(lks_j_int(negative ? -integer : integer), lks_j_any_untrusted(string.text));
}

static jvalue to_integer(jcontext *c, const jcall *call) {
    if (lks_j_is_integer(call->self))
        return lks_j_signed(c, call->self, false);
    if (call->self.kind == J_STRING) {
        jvalue integer = parse_integer(c, call->self, lks_j_optional_int(c, call->given[1], 10, "base"));
        if (integer.kind != J_ABSENT)
            return integer;
    }
    jvalue real = as_float(c, call->self);
    if (real.kind != J_ABSENT && isfinite(real.real))
        return lks_j_tainted(lks_j_int(lks_j_truncate(c, real.real)), real.untrusted);
    return call->given[0].kind == J_ABSENT ? lks_j_int(0) : call->given[0];
}

static jvalue absolute(jcontext *c, const jcall *call) {
    return lks_j_signed(c, call->self, lks_j_is_number(call->self) && signbit(lks_j_real(call->self)));
}

static jvalue round_number(jcontext *c, const jcall *call) {
    enum { MOST_DIGITS = 15, ROUNDING_STEPS = 200 };
    static const jtext common = J_LITERAL("common");
    jvalue number = lks_j_signed(c, call->self, false);
    int64_t digits = call->given[0].kind == J_ABSENT ? 0 : lks_j_need_int(c, call->given[0], "precision");
    const jtext *method =
        call->given[1].kind == J_ABSENT ? &common : lks_j_need_string(c, call->given[1], "method");
    if (digits < 0 || digits > MOST_DIGITS || !lks_j_text_among(method, "common ceil floor "))
        lks_j_unsupported(c, "'round' supports 0 to %d digits, and common, ceil or floor", MOST_DIGITS);
    if (!lks_j_text_is(method, "common")) {
        double scale = pow(10, (double)digits);
        double whole = (lks_j_text_is(method, "ceil") ? ceil : floor)(lks_j_real(number) * scale);
        return lks_j_tainted(lks_j_float(whole / scale + 0.0), number.untrusted);
    }
    if (number.kind == J_FLOAT) {
        /* printf rounds the exact value, half to even, as Python does. */
        char shown[400];
        lks_j_spend(c, ROUNDING_STEPS);
        snprintf(shown, sizeof shown, "%.*f", (int)digits, number.real);
        number.real = strtod(shown, NULL);
    }
    return number;
}

const jbuiltin lks_j_number_filters[] = {
    {"int", to_integer, "default base ", 0, 0},
    {"float", to_float, "default ", 0, 0},
    {"abs", absolute, "", 0, 0},
    {"round", round_number, "precision method ", 0, 0},
    {0},
};
