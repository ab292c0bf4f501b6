/* kernels/quant/decode_banks.h: the decoders of the types that only expert banks hold, shared by every back
 * end. Their groups have the common form, but for `d`, which lks_group_factor reads. */
#ifndef LKS_KERNELS_QUANT_DECODE_BANKS_H
#define LKS_KERNELS_QUANT_DECODE_BANKS_H

#include "kernels/quant/decode.h"

/* Twice the E2M1 numbers as signed bytes, entry 0 in the lowest. */
#define LKS_MXFP4_TABLE_LOW 0x0C08060403020100ull
#define LKS_MXFP4_TABLE_HIGH 0xF4F8FAFCFDFEFF00ull

LKS_SHARED int lks_mxfp4_value(unsigned code) {
    return (int8_t)(uint8_t)((code < 8 ? LKS_MXFP4_TABLE_LOW : LKS_MXFP4_TABLE_HIGH) >> 8 * (code & 7));
}

/* Half of an E8M0 number, since the values are doubled. */
LKS_SHARED float lks_mxfp4_factor(uint32_t exponent) {
    return lks_f32_from_bits(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23);
}

/* Seven signs are stored, and the eighth makes the number of negative weights even. */
LKS_SHARED uint32_t lks_iq2_signs(uint32_t seven) {
    uint32_t parity = 0x6996u >> ((seven ^ seven >> 4) & 15) & 1;
    return seven | parity << 7;
}

/* A block is an E8M0 scale and the nibbles of Q4_0. */
LKS_SHARED void lks_decode_MXFP4(const uint8_t *block, lks_group *out) {
    out->d = block[0];
    lks_take_nibbles(out, block + 1);
    for (unsigned i = 0; i < 32; i++)
        out->code[i] = (uint8_t)(lks_mxfp4_value(out->code[i]) + 128);
}

/* After d, each group has four grid indices, and a word of 4 x 7 signs under a scale of 4 bits. */
LKS_SHARED void lks_decode_IQ2_XXS(const uint8_t *block, size_t g, const uint64_t *grid, lks_group *out) {
    const uint8_t *indices = block + 2 + 8 * g;
    uint32_t word = lks_load_u16(indices + 4) | (uint32_t)lks_load_u16(indices + 6) << 16;
    out->d = lks_load_u16(block);
    out->scale[0] = out->scale[1] = (int8_t)(2 * (word >> 28) + 1);
    for (unsigned entry = 0; entry < 4; entry++) {
        uint32_t signs = lks_iq2_signs(word >> 7 * entry & 127);
        for (unsigned i = 0; i < 8; i++) {
            int magnitude = (int)(grid[indices[entry]] >> 8 * i & 0xFF);
            out->code[8 * entry + i] = (uint8_t)(signs >> i & 1 ? 128 - magnitude : 128 + magnitude);
        }
    }
}

/* As lks_decode_group, for every quantized type. `grid` is the device's copy of LKS_IQ2_GRID. */
LKS_SHARED void lks_decode_any_group(lks_type type, const uint8_t *row, size_t g, const uint64_t *grid,
                                     lks_group *out) {
    lks_decode_group(type, row, g, out);
    if (type == LKS_TYPE_IQ2_XXS)
        lks_decode_IQ2_XXS(row + g / 8 * 66, g % 8, grid, out);
    else if (type == LKS_TYPE_MXFP4)
        lks_decode_MXFP4(row + g * 17, out);
}

/* The d of the common form, which is exact in f32. */
LKS_SHARED float lks_group_factor(lks_type type, const lks_group *group) {
    if (type == LKS_TYPE_MXFP4)
        return lks_mxfp4_factor(group->d);
    return type == LKS_TYPE_IQ2_XXS ? lks_f16_to_f32(group->d) * 0.125f : lks_f16_to_f32(group->d);
}

#endif
