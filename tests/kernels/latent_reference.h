/* tests/kernels/latent_reference.h: a latent layer in f64. Each stage starts from what the device stored in
 * the stage before, so that a rounding or a choice that falls the other way spoils nothing after it. */
#ifndef LKS_TESTS_KERNELS_LATENT_REFERENCE_H
#define LKS_TESTS_KERNELS_LATENT_REFERENCE_H

#include "tests/kernels/latent_layer.h"

/* `row` ends a group of this compressor, and `got` is the stored vector. */
void check_stored_row(const latent_layer *layer, size_t compressor, course_row row, const float *got);
void check_choice(const latent_layer *layer, course_row row, const uint32_t *chosen);
/* `vectors` are the stored rows that it sees. */
void check_attention(const latent_layer *layer, course_row row, const float *const *vectors, size_t count,
                     const float *got);

#endif
