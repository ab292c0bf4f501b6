/* tests/kernels/latent_formulas.h: the checks of latent_reference.h, exact, by docs/arithmetic.md. */
#ifndef LKS_TESTS_KERNELS_LATENT_FORMULAS_H
#define LKS_TESTS_KERNELS_LATENT_FORMULAS_H

#include "tests/kernels/latent_layer.h"

void check_portable_row(const latent_layer *layer, size_t compressor, course_row row, const float *got);
void check_portable_choice(const latent_layer *layer, course_row row, const uint32_t *chosen);
void check_portable_attention(const latent_layer *layer, course_row row, const float *const *vectors,
                              size_t count, const float *got);

#endif
