/* Kernels over one row. The loops are written so that the compiler vectorises them. */
#include "kernels/cpu/isa/lanes.h"

float LKS_ISA(dot)(const float *a, const float *b, size_t dim) {
    float sums[LKS_WARP_LANES] = {0};
    size_t whole = dim / LKS_WARP_LANES * LKS_WARP_LANES;
    for (size_t first = 0; first < whole; first += LKS_WARP_LANES)
        for (size_t i = 0; i < LKS_WARP_LANES; i++)
            sums[i] = fmaf(a[first + i], b[first + i], sums[i]);
    for (size_t i = whole; i < dim; i++)
        sums[i - whole] = fmaf(a[i], b[i], sums[i - whole]);
    return lks_warp_halve(sums);
}

void LKS_ISA(rms_norm)(float *y, const float *x, const float *restrict weight, size_t dim, float eps) {
    float inverse = lks_inverse_rms(LKS_ISA(dot)(x, x, dim), dim, eps);
    for (size_t i = 0; i < dim; i++)
        y[i] = x[i] * inverse * weight[i];
}

void LKS_ISA(swiglu)(float *restrict y, const float *restrict gate, const float *restrict up, size_t dim,
                     float limit) {
    for (size_t i = 0; i < dim; i++)
        y[i] = lks_clamped_swiglu(gate[i], up[i], limit);
}

void LKS_ISA(rope_angles)(float *angles, uint32_t position, const float *frequencies, size_t count,
                          float gain) {
    for (size_t i = 0; i < count; i++)
        lks_rope_angle(position, frequencies[i], gain, &angles[i], &angles[count + i]);
}

void LKS_ISA(rotate)(float *restrict y, const float *x, const lks_rotation *rotation, float scale) {
    const size_t dim = rotation->head_dim, half = (dim - rotation->n_unturned) / 2;
    if (rotation->norm)
        LKS_ISA(rms_norm)(y, x, rotation->norm, dim, rotation->norm_eps);
    else
        memcpy(y, x, dim * sizeof *y);
    const float *cosines = rotation->angles, *sines = cosines + dim / 2;
    for (size_t i = 0; i < half; i++) {
        float a = y[i], b = y[half + i];
        y[i] = fmaf(a, cosines[i], -(b * sines[i])) * scale;
        y[half + i] = fmaf(b, cosines[i], a * sines[i]) * scale;
    }
    for (size_t i = 2 * half; i < dim; i++)
        y[i] *= scale;
}

void LKS_ISA(store_f16)(uint16_t *restrict row, const float *restrict x, size_t head_dim) {
    for (size_t i = 0; i < head_dim; i++)
        row[i] = lks_f32_to_f16(x[i]);
    for (size_t i = head_dim; i < lks_kv_row_width((uint32_t)head_dim); i++)
        row[i] = 0;
}

/* Compared as bits, so that NaN is the largest. */
LKS_INLINE float peak_of(const float *x, size_t count) {
    uint32_t peak = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t magnitude = lks_f32_bits(x[i]) & 0x7FFFFFFFu;
        peak = magnitude > peak ? magnitude : peak;
    }
    return lks_f32_from_bits(peak);
}

#ifdef LKS_ISA_AVX2
LKS_INLINE void round_group(int8_t *codes, int16_t *half_sums, const float *x, float inverse) {
    __m256i words[4];
    LKS_UNROLL
    for (size_t v = 0; v < 4; v++)
        words[v] = _mm256_cvtps_epi32(lks_lanes_load(x + v * LKS_LANES) * inverse);
    __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(words[0], words[1]), _mm256_packs_epi32(words[2], words[3]));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((__m256i *)codes, bytes);
    /* Made unsigned, bytes are summed in eights by one instruction. */
    __m256i sums = _mm256_sad_epu8(_mm256_xor_si256(bytes, _mm256_set1_epi8(-128)), _mm256_setzero_si256());
    sums = _mm256_add_epi32(sums, _mm256_srli_si256(sums, 8));
    half_sums[0] = (int16_t)(_mm256_extract_epi32(sums, 0) - 16 * 128);
    half_sums[1] = (int16_t)(_mm256_extract_epi32(sums, 4) - 16 * 128);
}
#else
LKS_INLINE void round_group(int8_t *restrict codes, int16_t *restrict half_sums, const float *x,
                            float inverse) {
    for (size_t i = 0; i < LKS_GROUP_WEIGHTS; i++)
        codes[i] = (int8_t)rintf(x[i] * inverse);
    half_sums[0] = half_sums[1] = 0;
    for (size_t i = 0; i < LKS_GROUP_WEIGHTS; i++)
        half_sums[i / 16] = (int16_t)(half_sums[i / 16] + codes[i]);
}
#endif

LKS_INLINE void quantize_row(lks_int8_tile tile, size_t row, const float *x, size_t cols,
                             size_t block_weights) {
    static const float zeros[LKS_WIDE_BLOCK];
    const size_t n_groups = block_weights / LKS_GROUP_WEIGHTS;
    for (size_t block = 0; block < cols / block_weights; block++, x += block_weights) {
        float peak = peak_of(x, block_weights);
        bool usable = peak >= lks_pow2(-120) && peak < INFINITY;
        float inverse = usable ? 127.0f / peak : 0.0f;
        tile.scales[block * tile.n_rows + row] = peak / 127.0f;
        int16_t *sums = tile.sums + (block * tile.n_rows + row) * lks_sums_per_block(block_weights);
        for (size_t g = 0; g < n_groups; g++) {
            int8_t *codes = tile.codes + ((block * n_groups + g) * tile.n_rows + row) * LKS_GROUP_WEIGHTS;
            round_group(codes, sums + 2 * g, (usable ? x : zeros) + g * LKS_GROUP_WEIGHTS, inverse);
            if (block_weights == LKS_WIDE_BLOCK)
                sums[2 * n_groups + g] = (int16_t)(sums[2 * g] + sums[2 * g + 1]);
        }
    }
}

void LKS_ISA(quantize)(const lks_int8_tile *tile, size_t row, const float *x, size_t cols,
                       size_t block_weights) {
    if (block_weights == LKS_WIDE_BLOCK)
        quantize_row(*tile, row, x, cols, LKS_WIDE_BLOCK);
    else
        quantize_row(*tile, row, x, cols, LKS_GROUP_WEIGHTS);
}
