/* kernels/quant/decode.h: the one decoder of each block type, shared by every back end. */
#ifndef LKS_KERNELS_QUANT_DECODE_H
#define LKS_KERNELS_QUANT_DECODE_H

#include "kernels/quant/types.h"
#include "kernels/scalar.h"

#define LKS_GROUP_WEIGHTS 32

/* The form that all types share: weight i is d * scale[i / 16] * value(code[i]) - dmin * min[i / 16]. */
typedef struct {
    uint8_t code[LKS_GROUP_WEIGHTS];
    uint16_t d, dmin; /* f16 */
    int8_t scale[2];
    uint8_t min[2];
} lks_group;

/* The IQ4 table as signed bytes, entry 0 in the lowest. */
#define LKS_IQ4_TABLE_LOW 0xF6EADDCFBFAD9881ull
#define LKS_IQ4_TABLE_HIGH 0x7159453526190D01ull

LKS_SHARED int lks_iq4_value(unsigned code) {
    return (int8_t)(uint8_t)((code < 8 ? LKS_IQ4_TABLE_LOW : LKS_IQ4_TABLE_HIGH) >> 8 * (code & 7));
}

LKS_SHARED uint16_t lks_load_u16(const uint8_t *bytes) {
    return (uint16_t)(bytes[0] | bytes[1] << 8);
}

/* Element i of a row of F32, F16 or BF16. */
LKS_SHARED float lks_decode_float(lks_type type, const uint8_t *row, size_t i) {
    if (type == LKS_TYPE_F32)
        return lks_f32_from_bits(lks_load_u16(row + 4 * i) | (uint32_t)lks_load_u16(row + 4 * i + 2) << 16);
    uint16_t bits = lks_load_u16(row + 2 * i);
    return type == LKS_TYPE_F16 ? lks_f16_to_f32(bits) : lks_bf16_to_f32(bits);
}

/* Adds `width` bits, found at bit `from` of 32 bytes, to the codes at bit `to`. */
LKS_SHARED void lks_take_bits(lks_group *out, const uint8_t *bytes, unsigned from, unsigned width,
                              unsigned to) {
    for (unsigned i = 0; i < 32; i++)
        out->code[i] |= (uint8_t)((bytes[i] >> from & ((1u << width) - 1)) << to);
}

LKS_SHARED void lks_take_nibbles(lks_group *out, const uint8_t *bytes) {
    for (unsigned i = 0; i < 16; i++) {
        out->code[i] = bytes[i] & 15;
        out->code[i + 16] = bytes[i] >> 4;
    }
}

/* Each decoder fills in group g of one block. out arrives zeroed, with scales of 1. */

LKS_SHARED void lks_decode_Q4_0(const uint8_t *block, size_t g, lks_group *out) {
    (void)g;
    out->d = lks_load_u16(block);
    lks_take_nibbles(out, block + 2);
}

LKS_SHARED void lks_decode_IQ4_NL(const uint8_t *block, size_t g, lks_group *out) {
    lks_decode_Q4_0(block, g, out);
}

LKS_SHARED void lks_decode_Q5_0(const uint8_t *block, size_t g, lks_group *out) {
    (void)g;
    out->d = lks_load_u16(block);
    lks_take_nibbles(out, block + 6);
    for (unsigned i = 0; i < 32; i++)
        out->code[i] |= (uint8_t)((block[2 + i / 8] >> i % 8 & 1) << 4);
}

/* Q4_1 and Q5_1 are d, an added offset, and then the codes of Q4_0 and Q5_0. */
LKS_SHARED void lks_take_offset(lks_group *out, const uint8_t *block) {
    out->d = lks_load_u16(block);
    out->dmin = lks_load_u16(block + 2) ^ 0x8000;
    out->min[0] = out->min[1] = 1;
}

LKS_SHARED void lks_decode_Q4_1(const uint8_t *block, size_t g, lks_group *out) {
    lks_decode_Q4_0(block + 2, g, out);
    lks_take_offset(out, block);
}

LKS_SHARED void lks_decode_Q5_1(const uint8_t *block, size_t g, lks_group *out) {
    lks_decode_Q5_0(block + 2, g, out);
    lks_take_offset(out, block);
}

LKS_SHARED void lks_decode_Q8_0(const uint8_t *block, size_t g, lks_group *out) {
    (void)g;
    out->d = lks_load_u16(block);
    for (unsigned i = 0; i < 32; i++)
        out->code[i] = block[2 + i] ^ 0x80;
}

LKS_SHARED void lks_decode_Q2_K(const uint8_t *block, size_t g, lks_group *out) {
    out->d = lks_load_u16(block + 80);
    out->dmin = lks_load_u16(block + 82);
    lks_take_bits(out, block + 16 + g / 4 * 32, g % 4 * 2, 2, 0);
    for (size_t half = 0; half < 2; half++) {
        out->scale[half] = (int8_t)(block[2 * g + half] & 15);
        out->min[half] = block[2 * g + half] >> 4;
    }
}

LKS_SHARED void lks_decode_Q3_K(const uint8_t *block, size_t g, lks_group *out) {
    out->d = lks_load_u16(block + 108);
    lks_take_bits(out, block + 32 + g / 4 * 32, g % 4 * 2, 2, 0);
    lks_take_bits(out, block, (unsigned)g, 1, 2);
    for (size_t half = 0; half < 2; half++) {
        size_t s = 2 * g + half;
        int low = block[96 + s % 8] >> s / 8 * 4 & 15, high = block[104 + s % 4] >> s / 4 * 2 & 3;
        out->scale[half] = (int8_t)((low | high << 4) - 32);
    }
}

/* The 16 bytes that open Q4_K and Q5_K: d, dmin, and eight scales and minimums of 6 bits. */
LKS_SHARED void lks_take_k_scales(lks_group *out, const uint8_t *block, size_t g) {
    const uint8_t *packed = block + 4;
    int scale = g < 4 ? packed[g] & 63 : (packed[g + 4] & 15) | (packed[g - 4] >> 6) << 4;
    int min = g < 4 ? packed[g + 4] & 63 : packed[g + 4] >> 4 | (packed[g] >> 6) << 4;
    out->d = lks_load_u16(block);
    out->dmin = lks_load_u16(block + 2);
    out->scale[0] = out->scale[1] = (int8_t)scale;
    out->min[0] = out->min[1] = (uint8_t)min;
}

LKS_SHARED void lks_decode_Q4_K(const uint8_t *block, size_t g, lks_group *out) {
    lks_take_k_scales(out, block, g);
    lks_take_bits(out, block + 16 + g / 2 * 32, g % 2 * 4, 4, 0);
}

LKS_SHARED void lks_decode_Q5_K(const uint8_t *block, size_t g, lks_group *out) {
    lks_take_k_scales(out, block, g);
    lks_take_bits(out, block + 48 + g / 2 * 32, g % 2 * 4, 4, 0);
    lks_take_bits(out, block + 16, (unsigned)g, 1, 4);
}

LKS_SHARED void lks_decode_Q6_K(const uint8_t *block, size_t g, lks_group *out) {
    out->d = lks_load_u16(block + 208);
    lks_take_bits(out, block + g / 4 * 64 + g % 2 * 32, g % 4 / 2 * 4, 4, 0);
    lks_take_bits(out, block + 128 + g / 4 * 32, g % 4 * 2, 2, 4);
    out->scale[0] = (int8_t)block[192 + 2 * g];
    out->scale[1] = (int8_t)block[193 + 2 * g];
}

LKS_SHARED void lks_decode_IQ4_XS(const uint8_t *block, size_t g, lks_group *out) {
    int low = block[4 + g / 2] >> g % 2 * 4 & 15, high = lks_load_u16(block + 2) >> 2 * g & 3;
    out->d = lks_load_u16(block);
    out->scale[0] = out->scale[1] = (int8_t)((low | high << 4) - 32);
    lks_take_nibbles(out, block + 8 + 16 * g);
}

/* Decodes weights [32 * g, 32 * g + 32) of a quantized row in the file's layout. */
LKS_SHARED void lks_decode_group(lks_type type, const uint8_t *row, size_t g, lks_group *out) {
    memset(out, 0, sizeof *out);
    out->scale[0] = out->scale[1] = 1;
    switch (type) {
#define LKS_DECODE_CASE(name, id, weights, bytes, ...)                                                       \
    case LKS_TYPE_##name:                                                                                    \
        lks_decode_##name(row + g / ((weights) / 32) * (bytes), g % ((weights) / 32), out);                  \
        break;
        LKS_QUANT_TYPES(LKS_DECODE_CASE)
#undef LKS_DECODE_CASE
    default:
        break;
    }
}

#endif
