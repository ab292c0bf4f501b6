/* kernels/quant/quantize.h: f32 weights to a block type, rounded as GGUF's reference quantizers round. */
#ifndef LKS_KERNELS_QUANT_QUANTIZE_H
#define LKS_KERNELS_QUANT_QUANTIZE_H

#include "kernels/quant/types.h"

/* Writes lks_row_bytes(type, cols) bytes in the file's layout to `out`, which may be unaligned. type is Q8_0
 * or Q4_0, and cols is a multiple of 32, so several whole rows may be passed as one. Returns false for any
 * other type or width, and for a weight that is not finite or too large for an f16 scale. */
bool lks_quantize_row(lks_type type, const float *row, size_t cols, void *out);

#endif
