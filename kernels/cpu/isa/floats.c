#include "kernels/cpu/isa/floats.h"

void LKS_ISA(widen)(float *restrict to, lks_type type, const void *restrict from, size_t count) {
    typedef uint16_t loose_half __attribute__((aligned(1), may_alias));
    const loose_half *halves = from;
    if (type == LKS_TYPE_F32) {
        memcpy(to, from, count * sizeof *to);
    } else if (type == LKS_TYPE_BF16) {
        for (size_t i = 0; i < count; i++)
            to[i] = lks_bf16_to_f32(halves[i]);
    } else {
#ifdef LKS_ISA_AVX2
        for (size_t i = 0; i < count; i += LKS_LANES)
            lks_lanes_store(to + i, lks_lanes_load_f16(halves + i));
#else
        for (size_t i = 0; i < count; i++)
            to[i] = lks_widen_f16(halves[i]);
#endif
    }
}

void LKS_ISA(transpose)(float *restrict to, size_t to_stride, const float *restrict from, size_t from_stride,
                        size_t rows, size_t cols) {
    for (size_t row = 0; row < rows; row += LKS_LANES)
        for (size_t col = 0; col < cols; col += 4) {
#ifdef LKS_ISA_AVX2
            __m256i words[4];
            lks_turn_words((const uint8_t *)(from + row * from_stride + col), from_stride * sizeof *from,
                           words);
            for (size_t i = 0; i < 4; i++)
                lks_lanes_store(to + (col + i) * to_stride + row, (lks_lanes)words[i]);
#else
            for (size_t i = 0; i < 4; i++)
                for (size_t lane = 0; lane < LKS_LANES; lane++)
                    to[(col + i) * to_stride + row + lane] = from[(row + lane) * from_stride + col + i];
#endif
        }
}
