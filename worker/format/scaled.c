#include "worker/format/scaled.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "kernels/quant/decode.h"

#define FP4_BLOCK_BYTES (LKS_FP4_BLOCK / 2)

static bool is_fp8(const lks_tensor *tensor) {
    return tensor->raw == LKS_RAW_E4M3;
}

const lks_tensor *lks_find_scales(const lks_source *source, const lks_tensor *tensor) {
    if (!is_fp8(tensor) && tensor->raw != LKS_RAW_BYTE)
        return NULL;
    char name[160];
    size_t stem = strlen(tensor->name) - (lks_ends_with(tensor->name, ".weight") ? strlen(".weight") : 0);
    snprintf(name, sizeof name, "%.*s.scale", (int)stem, tensor->name);
    const lks_tensor *official = lks_source_find(source, name);
    snprintf(name, sizeof name, "%s_scale_inv", tensor->name); /* as transformers names them */
    return official ? official : lks_source_find(source, name);
}

bool lks_scales_suit(const lks_tensor *tensor, const lks_tensor *scales) {
    return scales->raw == LKS_RAW_E8M0 || scales->raw == LKS_RAW_BYTE || (is_fp8(tensor) && scales->type);
}

void lks_shape_of_scales(const lks_tensor *tensor, uint64_t *shape) {
    memcpy(shape, tensor->shape, sizeof tensor->shape);
    uint64_t *rows = &shape[tensor->n_dims - 2], *cols = rows + 1;
    *rows = is_fp8(tensor) ? howmany(*rows, LKS_FP8_TILE) : *rows;
    *cols = is_fp8(tensor) ? howmany(*cols, LKS_FP8_TILE) : *cols / FP4_BLOCK_BYTES;
}

lks_type lks_scaled_type(const lks_tensor *tensor) {
    return is_fp8(tensor) ? LKS_TYPE_BF16 : LKS_TYPE_MXFP4;
}

static float e4m3_value(unsigned code) {
    int exponent = (int)(code >> 3 & 15), mantissa = (int)(code & 7);
    float size = exponent ? (float)(8 + mantissa) * lks_pow2(exponent - 10) : (float)mantissa * lks_pow2(-9);
    return (code & 0x7F) == 0x7F ? NAN : code & 0x80 ? -size : size;
}

static float scale_value(const lks_tensor *scales, const uint8_t *row, size_t i) {
    if (scales->type)
        return lks_decode_float(scales->type->type, row, i);
    return row[i] == 255 ? NAN : ldexpf(1, row[i] - 127);
}

static void widen_fp8_row(const float *values, const uint8_t *codes, size_t cols, const lks_tensor *scales,
                          const uint8_t *scale_row, uint16_t *out) {
    for (size_t first = 0; first < cols; first += LKS_FP8_TILE) {
        float scale = scale_value(scales, scale_row, first / LKS_FP8_TILE);
        for (size_t i = first, end = MIN(first + LKS_FP8_TILE, cols); i < end; i++)
            out[i] = lks_f32_to_bf16(values[codes[i]] * scale);
    }
}

/* Here neighbours share a byte. In MXFP4, weight j shares one with weight j + 16. */
static void repack_fp4(const uint8_t *restrict codes, const uint8_t *restrict scales, size_t n_blocks,
                       uint8_t *restrict out) {
    for (size_t block = 0; block < n_blocks; block++, codes += FP4_BLOCK_BYTES) {
        *out++ = scales[block];
        for (size_t i = 0; i < FP4_BLOCK_BYTES / 2; i++) {
            uint8_t low = codes[i], high = codes[i + FP4_BLOCK_BYTES / 2];
            *out++ = (uint8_t)((low & 15) | high << 4);
            *out++ = (uint8_t)(low >> 4 | (high & 0xF0));
        }
    }
}

/* Each matrix of a stack starts a new row of tiles. */
static size_t scale_row_of(const lks_tensor *tensor, size_t row) {
    size_t rows = tensor->shape[tensor->n_dims - 2];
    return is_fp8(tensor) ? row / rows * howmany(rows, LKS_FP8_TILE) + row % rows / LKS_FP8_TILE : row;
}

static size_t row_bytes_of(const lks_tensor *tensor) {
    size_t cols = tensor->shape[tensor->n_dims - 1];
    return tensor->type ? lks_row_bytes(tensor->type->type, cols) : cols;
}

static bool read_rows(lks_direct *direct, const lks_source *source, const lks_tensor *tensor,
                      size_t first_row, size_t n_rows, void *out, lks_error *err) {
    return lks_direct_read(direct, &source->files[tensor->file],
                           tensor->offset + first_row * row_bytes_of(tensor), out,
                           n_rows * row_bytes_of(tensor), err);
}

bool lks_read_scaled_rows(lks_direct *direct, const lks_source *source, const lks_tensor *tensor,
                          const lks_tensor *scales, size_t first_row, size_t n_rows, void *out,
                          lks_error *err) {
    size_t width = row_bytes_of(tensor), scale_width = row_bytes_of(scales);
    size_t first_scales = scale_row_of(tensor, first_row);
    size_t n_scale_rows = scale_row_of(tensor, first_row + n_rows - 1) + 1 - first_scales;
    uint8_t *codes = malloc(n_rows * width + n_scale_rows * scale_width);
    if (!codes)
        return lks_fail(err, LKS_ENOMEM, "no memory to read tensor %s", tensor->name);
    uint8_t *scale_rows = codes + n_rows * width;
    bool ok = read_rows(direct, source, tensor, first_row, n_rows, codes, err) &&
              read_rows(direct, source, scales, first_scales, n_scale_rows, scale_rows, err);
    if (ok && is_fp8(tensor)) {
        float values[UINT8_MAX + 1];
        for (unsigned code = 0; code <= UINT8_MAX; code++)
            values[code] = e4m3_value(code);
        for (size_t row = 0; row < n_rows; row++)
            widen_fp8_row(values, codes + row * width, width, scales,
                          scale_rows + (scale_row_of(tensor, first_row + row) - first_scales) * scale_width,
                          (uint16_t *)out + row * width);
    } else if (ok) {
        repack_fp4(codes, scale_rows, n_rows * scale_width, out);
    }
    free(codes);
    return ok;
}
