/* Arithmetic, concatenation and repetition. */
#include "daemon/text/jinja/print.h"
#include "daemon/text/jinja/value.h"

#include <math.h>

static void check_overflow(jcontext *c, bool overflowed) {
    if (overflowed)
        lks_j_unsupported(c, "a result does not fit a 64-bit integer");
}

static int64_t integer_power(jcontext *c, int64_t base, int64_t exponent) {
    int64_t result = 1;
    for (; exponent; exponent /= 2) {
        if (exponent % 2)
            check_overflow(c, __builtin_mul_overflow(result, base, &result));
        if (exponent > 1)
            check_overflow(c, __builtin_mul_overflow(base, base, &base));
    }
    return result;
}

static int64_t integer_operation(jcontext *c, joperator operation, int64_t a, int64_t b) {
    int64_t result = 0;
    if (operation == J_POWER)
        return integer_power(c, a, b);
    if (operation == J_ADD) {
        check_overflow(c, __builtin_add_overflow(a, b, &result));
    } else if (operation == J_SUBTRACT) {
        check_overflow(c, __builtin_sub_overflow(a, b, &result));
    } else if (operation == J_MULTIPLY || (operation == J_FLOOR_DIVIDE && b == -1)) {
        check_overflow(c, __builtin_mul_overflow(a, b, &result));
    } else if (b != -1 && b != 0) {
        bool adjust = a % b != 0 && (a < 0) != (b < 0); /* Python rounds down, C towards zero */
        result = operation == J_MODULO ? a % b + (adjust ? b : 0) : a / b - adjust;
    }
    return result;
}

static double float_division(jcontext *c, joperator operation, double a, double b) {
    /* fmod takes a round for each bit between the two exponents. */
    if (isfinite(a) && isfinite(b) && fabs(a) > fabs(b))
        lks_j_spend(c, (uint64_t)(logb(a) - logb(b)) / 4);
    double rest = fmod(a, b);
    double quotient = (a - rest) / b;
    if (rest != 0 && (rest < 0) != (b < 0)) {
        rest += b;
        quotient -= 1;
    }
    if (operation == J_MODULO)
        return rest != 0 ? rest : copysign(0, b);
    if (quotient == 0)
        return copysign(0, a / b);
    return floor(quotient) + (quotient - floor(quotient) > 0.5);
}

static double float_operation(jcontext *c, joperator operation, double a, double b) {
    switch (operation) {
    case J_ADD:
        return a + b;
    case J_SUBTRACT:
        return a - b;
    case J_MULTIPLY:
        return a * b;
    case J_DIVIDE:
        return a / b;
    case J_POWER:
        if (isfinite(a) && isfinite(b) && !isfinite(pow(a, b)))
            lks_j_unsupported(c, "%g ** %g is not a finite real number", a, b);
        return pow(a, b);
    default:
        return float_division(c, operation, a, b);
    }
}

static jvalue arithmetic(jcontext *c, joperator operation, jvalue a, jvalue b) {
    if ((operation == J_DIVIDE || operation == J_FLOOR_DIVIDE || operation == J_MODULO) && !lks_j_truth(b))
        lks_j_invalid(c, "division by zero");
    if (lks_j_is_integer(a) && lks_j_is_integer(b) && operation != J_DIVIDE &&
        (operation != J_POWER || b.integer >= 0))
        return lks_j_int(integer_operation(c, operation, a.integer, b.integer));
    return lks_j_float(float_operation(c, operation, lks_j_real(a), lks_j_real(b)));
}

static void push_all(jcontext *c, jlist *list, const jlist *items) {
    lks_j_spend(c, items->count);
    for (size_t i = 0; i < items->count; i++)
        lks_j_push(c, list, items->items[i]);
}

/* The sum takes over the left list's spare capacity, so that `list = list + [item]` stays linear. */
static jlist *add_lists(jcontext *c, jlist *left, const jlist *right) {
    jlist *sum = lks_j_duplicate(c, left, sizeof *left);
    left->capacity = left->count;
    push_all(c, sum, right);
    return sum;
}

static jvalue add_strings(jcontext *c, jvalue a, jvalue b) {
    if (a.markup || b.markup) {
        a = lks_j_escape(c, a);
        b = lks_j_escape(c, b);
    }
    a.text = lks_j_concatenate(c, a.text, b.text);
    return a;
}

static bool is_repeatable(jvalue value) {
    return value.kind == J_STRING || value.kind == J_LIST || value.kind == J_TUPLE;
}

static jvalue repeat(jcontext *c, jvalue value, int64_t times) {
    if (value.kind == J_STRING) {
        size_t start = c->output.size;
        lks_j_write_repeated(c, value.text, times);
        value.text = lks_j_take(c, start);
        return value;
    }
    size_t copies = times > 0 && value.list->count ? (size_t)times : 0;
    lks_j_need_memory(c, copies, value.list->count * sizeof value);
    jlist *list = lks_j_list(c, copies * value.list->count);
    while (copies--)
        push_all(c, list, value.list);
    return lks_j_sequence(value.kind, list);
}

jvalue lks_j_operate(jcontext *c, joperator operation, jvalue a, jvalue b) {
    static const char *const symbols[] = {"+", "-", "*", "/", "//", "%", "**", "~"};
    if (operation == J_JOIN)
        return lks_j_string(lks_j_concatenate(c, lks_j_to_text(c, a), lks_j_to_text(c, b)));
    if (lks_j_is_number(a) && lks_j_is_number(b))
        return lks_j_tainted(arithmetic(c, operation, a, b), a.untrusted || b.untrusted);
    if (operation == J_MODULO && a.kind == J_STRING)
        return lks_j_string(lks_j_format_percent(c, a.text, b));
    if (operation == J_ADD && a.kind == b.kind && is_repeatable(a))
        return a.kind == J_STRING ? add_strings(c, a, b)
                                  : lks_j_sequence(a.kind, add_lists(c, a.list, b.list));
    if (operation == J_MULTIPLY && is_repeatable(a) && lks_j_is_integer(b))
        return repeat(c, a, b.integer);
    if (operation == J_MULTIPLY && is_repeatable(b) && lks_j_is_integer(a))
        return repeat(c, b, a.integer);
    lks_j_need_defined(c, a);
    lks_j_need_defined(c, b);
    lks_j_invalid(c, "cannot compute %s %s %s", lks_j_kind_name(a.kind), symbols[operation],
                  lks_j_kind_name(b.kind));
}

jvalue lks_j_signed(jcontext *c, jvalue value, bool negate) {
    lks_j_need_defined(c, value);
    if (!lks_j_is_number(value))
        lks_j_invalid(c, "%s cannot take a sign", lks_j_kind_name(value.kind));
    return lks_j_operate(c, J_MULTIPLY, value, lks_j_int(negate ? -1 : 1));
}
