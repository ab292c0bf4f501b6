/* A number with d decimals is a whole number of 10^-d, with a point before its last d digits. */
#include "daemon/text/grammar/numbers.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define LARGEST 9007199254740991 /* a double holds every whole number up to here */
#define MOST_DECIMALS 9
#define MOST_FREE_DIGITS 18

typedef struct {
    lks_grammar *grammar;
    size_t decimals;
    lks_rule any[24]; /* by the count of digits that are left */
} layout;

static lks_rule digit_then(const layout *shape, int least, int most, size_t left, lks_rule rest) {
    if (least > most)
        return LKS_NEVER;
    lks_rule digit = lks_bytes(shape->grammar, (unsigned)least, (unsigned)most);
    return LKS_CHAIN(shape->grammar, left == shape->decimals ? lks_word(shape->grammar, ".") : LKS_EMPTY,
                     digit, rest);
}

/* The strings of `left` digits from low to high. */
static lks_rule digits_between(const layout *shape, const char *low, const char *high, size_t left) {
    static const char zeros[] = "00000000000000000000", nines[] = "99999999999999999999";
    if (strncmp(low, zeros, left) == 0 && strncmp(high, nines, left) == 0)
        return shape->any[left];
    if (*low == *high)
        return digit_then(shape, *low, *low, left, digits_between(shape, low + 1, high + 1, left - 1));
    lks_rule first = digit_then(shape, *low, *low, left, digits_between(shape, low + 1, nines, left - 1));
    lks_rule middle = digit_then(shape, *low + 1, *high - 1, left, shape->any[left - 1]);
    lks_rule last = digit_then(shape, *high, *high, left, digits_between(shape, zeros, high + 1, left - 1));
    return lks_either(shape->grammar, first, lks_either(shape->grammar, middle, last));
}

static lks_rule magnitudes(const layout *shape, int64_t least, int64_t most) {
    lks_rule rule = LKS_NEVER;
    int64_t beyond = 1;
    for (size_t width = 1; least <= most; width++) {
        beyond *= 10;
        if (width <= shape->decimals || least >= beyond)
            continue;
        char low[24], high[24];
        snprintf(low, sizeof low, "%0*lld", (int)width, (long long)least);
        snprintf(high, sizeof high, "%0*lld", (int)width, (long long)MIN(most, beyond - 1));
        rule = lks_either(shape->grammar, rule, digits_between(shape, low, high, width));
        least = beyond;
    }
    return rule;
}

/* The least count of units that reads back as `bound` or more. The division rounds as a parser does. */
static int64_t units_from(double bound, double scale) {
    int64_t units = (int64_t)fmax(-LARGEST, fmin(floor(bound * scale) - 2, LARGEST + 1.0));
    while (units <= LARGEST && (double)units / scale < bound)
        units++;
    return units;
}

static lks_rule unbounded_number(lks_grammar *grammar, bool has_fraction) {
    lks_rule digit = lks_bytes(grammar, '0', '9'), minus = lks_word(grammar, "-");
    lks_rule digits =
        lks_both(grammar, lks_bytes(grammar, '1', '9'), lks_repeat(grammar, digit, 0, MOST_FREE_DIGITS - 1));
    lks_rule whole =
        lks_both(grammar, lks_maybe(grammar, minus), lks_either(grammar, lks_word(grammar, "0"), digits));
    if (!has_fraction)
        return whole;
    lks_rule fraction =
        lks_both(grammar, lks_word(grammar, "."), lks_repeat(grammar, digit, 1, MOST_FREE_DIGITS));
    lks_rule exponent =
        LKS_CHAIN(grammar, lks_either(grammar, lks_word(grammar, "e"), lks_word(grammar, "E")),
                  lks_maybe(grammar, lks_either(grammar, minus, lks_word(grammar, "+"))),
                  lks_repeat(grammar, digit, 1, 2));
    return LKS_CHAIN(grammar, whole, lks_maybe(grammar, fraction), lks_maybe(grammar, exponent));
}

lks_rule lks_number(lks_grammar *grammar, double least, double most, bool has_fraction) {
    if (least == -INFINITY && most == INFINITY)
        return unbounded_number(grammar, has_fraction);
    lks_rule positive = LKS_NEVER, negative = LKS_NEVER;
    int64_t scale = 1;
    for (size_t decimals = 0; decimals <= (has_fraction ? MOST_DECIMALS : 0); decimals++, scale *= 10) {
        layout shape = {grammar, decimals, {LKS_EMPTY}};
        for (size_t left = 1; left < MOST_FREE_DIGITS; left++)
            shape.any[left] = digit_then(&shape, '0', '9', left, shape.any[left - 1]);
        int64_t low = units_from(least, (double)scale), high = -units_from(-most, (double)scale);
        positive = lks_either(grammar, positive, magnitudes(&shape, MAX(low, 0), high));
        negative = lks_either(grammar, negative, magnitudes(&shape, MAX(-high, 1), -low));
    }
    return lks_either(grammar, positive, lks_both(grammar, lks_word(grammar, "-"), negative));
}
