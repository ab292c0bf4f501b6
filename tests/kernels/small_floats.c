#include "tests/kernels/small_floats.h"

#include <math.h>
#include <string.h>

#define POINTS 128

const small_float e4m3 = {"E4M3", 3, 7, 127, 64, 1e-4f}, e2m1 = {"E2M1", 1, 1, 8, 32, 6 * 0x1p-126};

double small_float_value(const small_float *format, int code) {
    const int one = 1 << format->mantissa_bits, exponent = code / one, mantissa = code % one;
    const int steps = exponent == 0 ? 2 * mantissa : (one + mantissa) << exponent;
    return (double)steps / (one << format->exponent_bias);
}

double round_small_float(const small_float *format, double x, double largest) {
    int low = 0, high = format->n_codes - 1, exponent = 0;
    const double fraction =
        frexp(fmax(largest, format->least_largest) / small_float_value(format, high), &exponent);
    const double scale = ldexp(1, fraction == 0.5 ? exponent - 1 : exponent), magnitude = fabs(x) / scale;
    while (high - low > 1) {
        const int middle = (low + high) / 2;
        *(small_float_value(format, middle) <= magnitude ? &low : &high) = middle;
    }
    const double half_way = (small_float_value(format, low) + small_float_value(format, high)) / 2;
    const int code = magnitude < half_way || (magnitude == half_way && low % 2 == 0) ? low : high;
    return copysign(small_float_value(format, code) * scale, x);
}

void round_groups(const small_float *format, float *x, size_t count) {
    for (size_t first = 0; first < count; first += format->group) {
        const size_t end = first + format->group < count ? first + format->group : count;
        float largest = 0;
        for (size_t i = first; i < end; i++)
            largest = fmaxf(largest, fabsf(x[i]));
        for (size_t i = first; i < end; i++)
            x[i] = (float)round_small_float(format, x[i], largest);
    }
}

void exact_hadamard(double *x) {
    double sums[POINTS] = {0};
    for (unsigned j = 0; j < POINTS; j++)
        for (unsigned i = 0; i < POINTS; i++)
            sums[i] += __builtin_parity(i & j) ? -x[j] : x[j];
    memcpy(x, sums, sizeof sums);
}
