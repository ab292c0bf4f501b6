/* worker/format/scaled.h: the FP8 and FP4 matrices of safetensors files, whose scales are a second tensor.
 * FP8 has a scale for each square tile and is read as BF16, which is exact under a power of two.
 * FP4 has two weights a byte and a power of two for every 32, and is read as MXFP4, which is exact. */
#ifndef LKS_WORKER_FORMAT_SCALED_H
#define LKS_WORKER_FORMAT_SCALED_H

#include "worker/format/direct.h"
#include "worker/format/source.h"

#define LKS_FP8_TILE 128
#define LKS_FP4_BLOCK 32

/* The scales of a tensor of E4M3 or of bytes, by their name. NULL if there are none. */
const lks_tensor *lks_find_scales(const lks_source *source, const lks_tensor *tensor);
/* Whether the tensor can be read under scales of this type. */
bool lks_scales_suit(const lks_tensor *tensor, const lks_tensor *scales);
/* Fills in the shape that its scales must have. The tensor has at least two dimensions. */
void lks_shape_of_scales(const lks_tensor *tensor, uint64_t *shape);
lks_type lks_scaled_type(const lks_tensor *tensor);
/* Reads rows, at least one, in that type. They are numbered through all the outer dimensions. A weight that
 * is NaN or overflows comes out so that lks_row_is_finite refuses it. Safe from any thread. */
bool lks_read_scaled_rows(lks_direct *direct, const lks_source *source, const lks_tensor *tensor,
                          const lks_tensor *scales, size_t first_row, size_t n_rows, void *out,
                          lks_error *err);

#endif
