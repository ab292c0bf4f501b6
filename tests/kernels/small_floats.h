/* tests/kernels/small_floats.h: the FP8 and FP4 roundings by their definition, as a search among all of a
 * format's numbers. It shares nothing with kernels/rounding.h. */
#ifndef LKS_TESTS_KERNELS_SMALL_FLOATS_H
#define LKS_TESTS_KERNELS_SMALL_FLOATS_H

#include <stddef.h>

typedef struct {
    const char *name;
    int mantissa_bits, exponent_bias;
    int n_codes; /* that are finite and not negative */
    size_t group;
    double least_largest; /* a group's largest magnitude counts as at least this */
} small_float;

extern const small_float e4m3, e2m1;

double small_float_value(const small_float *format, int code);
/* x, in a group whose largest magnitude is `largest`. */
double round_small_float(const small_float *format, double x, double largest);
void round_groups(const small_float *format, float *x, size_t count); /* the last may be short */
/* The 128-point Walsh-Hadamard transform in natural order, without its gain. */
void exact_hadamard(double *x);

#endif
