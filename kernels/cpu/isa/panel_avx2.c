/* The layouts of kernels/quant/decode.h and decode_banks.h, eight rows at a time. Bytes are transposed while
 * they are still packed. No load reaches outside its block. */
#include "kernels/cpu/isa/panel_avx2.h"

#include "kernels/cpu/isa/fields_avx2.h"

#define IQ2_OFFSET 43 /* makes every value positive */

LKS_INLINE void set_scales(lks_unpacked_group *group, ints low, ints high, short code_offset) {
    group->scales[0] = pair(low, low);
    group->scales[1] = pair(high, high);
    group->offsets = _mm256_mullo_epi16(pair(low, high), _mm256_set1_epi16(code_offset));
}

LKS_INLINE void take_nibbles(lks_unpacked_group *group, rows from, size_t offset, const __m256i *table) {
    __m256i words[4];
    load_words(from, offset, 4, words);
    LKS_UNROLL
    for (size_t quad = 0; quad < LKS_GROUP_QUADS; quad++) {
        const __m256i codes = byte_fields(words[quad % 4], quad / 4 * 4, 4, 0);
        group->quads[quad] = table ? _mm256_shuffle_epi8(*table, codes) : codes;
    }
}

/* All ones in byte i of a lane, if bit first + i of its word is set. */
LKS_INLINE __m256i spread_bits(__m256i word, size_t first) {
    const __m256i lanes = table_of(0x0404040400000000u, 0x0C0C0C0C08080808u);
    const __m256i bits = _mm256_set1_epi32((int)(0x08040201u << first % 8));
    const __m256i bytes =
        _mm256_shuffle_epi8(word, _mm256_add_epi8(lanes, _mm256_set1_epi8((char)(first / 8))));
    return _mm256_cmpeq_epi8(bytes & bits, bits);
}

/* Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL. */
LKS_INLINE void unpack_nibble_block(lks_type_info type, rows from, lks_unpacked_group *group) {
    const __m256i head = load_word(from, 0, 0), table = table_of(LKS_IQ4_TABLE_LOW, LKS_IQ4_TABLE_HIGH);
    group->d = f16_field(head, 0);
    if (type.has_min)
        group->dmin = -f16_field(head, 16);
    group->offsets = _mm256_set1_epi16((short)(type.has_min ? 1 : type.zero));
    take_nibbles(group, from, type.block_bytes - 16, type.has_table ? &table : NULL);
    if (type.code_bits != 5)
        return;
    const __m256i fifths = load_word(from, type.block_bytes - 20, 0);
    LKS_UNROLL
    for (size_t quad = 0; quad < LKS_GROUP_QUADS; quad++)
        group->quads[quad] |= spread_bits(fifths, 4 * quad) & _mm256_set1_epi8(16);
}

LKS_INLINE void unpack_q8_0(rows from, lks_unpacked_group *group) {
    group->d = f16_field(load_word(from, 0, 0), 0);
    load_words(from, 2, LKS_GROUP_QUADS, group->quads);
}

LKS_INLINE void unpack_mxfp4(rows from, lks_unpacked_group *group) {
    const __m256i table = mxfp4_codes();
    group->d = mxfp4_factors(from);
    group->offsets = _mm256_set1_epi16(MXFP4_OFFSET);
    take_nibbles(group, from, 1, &table);
}

/* 32 bytes hold `width` bits of the codes of 8 / width groups, which lie `apart`. They go to bit `to`, and
 * are added to the codes unless that is 0. */
LKS_INLINE void take_plane(lks_unpacked_group *groups, size_t apart, rows from, size_t offset, unsigned width,
                           unsigned to) {
    __m256i words[LKS_GROUP_QUADS];
    load_words(from, offset, LKS_GROUP_QUADS, words);
    for (size_t bit = 0; bit < 8; bit += width, groups += apart) {
        LKS_UNROLL
        for (size_t quad = 0; quad < LKS_GROUP_QUADS; quad++) {
            const __m256i bits = byte_fields(words[quad], bit, width, to);
            groups->quads[quad] = to ? _mm256_or_si256(groups->quads[quad], bits) : bits;
        }
    }
}

static void unpack_q2_k(rows from, lks_unpacked_group *groups) {
    const __m256i factors = load_word(from, 68, 3);
    __m256i scales[4];
    load_words(from, 0, 4, scales);
    groups->d = f16_field(factors, 0);
    groups->dmin = f16_field(factors, 16);
    for (size_t g = 0; g < LKS_PANEL_GROUPS; g++) {
        const __m256i word = _mm256_srli_epi32(scales[g / 2], g % 2 ? 16 : 0);
        set_scales(&groups[g], field(word, 0, 4), field(word, 8, 4), 0);
        groups[g].offsets = pair(field(word, 4, 4), field(word, 12, 4));
    }
    for (size_t half = 0; half < 2; half++)
        take_plane(groups + 4 * half, 1, from, 16 + 32 * half, 2, 0);
}

static void unpack_q3_k(rows from, lks_unpacked_group *groups) {
    __m256i words[4]; /* the last three hold the scales */
    load_words(from, 92, 4, words);
    groups->d = f16_field(load_word(from, 94, 3), 16);
    for (size_t four = 0; four < 4; four++) {
        const __m256i scales =
            byte_fields(words[1 + four % 2], four / 2 * 4, 4, 0) | byte_fields(words[3], 2 * four, 2, 4);
        for (size_t i = 0; i < 2; i++)
            set_scales(&groups[2 * four + i], field(scales, 16 * i, 6) - 32,
                       field(scales, 16 * i + 8, 6) - 32, 4);
    }
    for (size_t half = 0; half < 2; half++)
        take_plane(groups + 4 * half, 1, from, 32 + 32 * half, 2, 0);
    take_plane(groups, 1, from, 0, 1, 2);
}

static void unpack_q4_k(rows from, bool has_fifth_bit, lks_unpacked_group *groups) {
    __m256i head[4];
    load_words(from, 0, 4, head);
    groups->d = f16_field(head[0], 0);
    groups->dmin = f16_field(head[0], 16);
    __m256i scales[2], mins[2];
    k_scales(head, scales, mins);
    for (size_t g = 0; g < LKS_PANEL_GROUPS; g++) {
        const ints scale = field(scales[g / 4], g % 4 * 8, 6), min = field(mins[g / 4], g % 4 * 8, 6);
        set_scales(&groups[g], scale, scale, 0);
        groups[g].offsets = pair(min, min);
    }
    LKS_NO_UNROLL
    for (size_t g = 0; g < LKS_PANEL_GROUPS; g += 2)
        take_plane(groups + g, 1, from, (has_fifth_bit ? 48 : 16) + 16 * g, 4, 0);
    if (has_fifth_bit)
        take_plane(groups, 1, from, 16, 1, 4);
}

static void unpack_q6_k(rows from, lks_unpacked_group *groups) {
    __m256i scales[4];
    load_words(from, 192, 4, scales);
    groups->d = f16_field(load_word(from, 194, 3), 16);
    for (size_t g = 0; g < LKS_PANEL_GROUPS; g++)
        set_scales(&groups[g], (field(scales[g / 2], g % 2 * 16, 8) ^ 128) - 128,
                   (field(scales[g / 2], g % 2 * 16 + 8, 8) ^ 128) - 128, 32);
    LKS_NO_UNROLL
    for (size_t half = 0; half < 2; half++) {
        for (size_t g = 0; g < 2; g++)
            take_plane(groups + 4 * half + g, 2, from, 64 * half + 32 * g, 4, 0);
        take_plane(groups + 4 * half, 1, from, 128 + 32 * half, 2, 4);
    }
}

static void unpack_iq4_xs(rows from, lks_unpacked_group *groups) {
    const __m256i table = table_of(LKS_IQ4_TABLE_LOW, LKS_IQ4_TABLE_HIGH);
    __m256i head[4];
    load_words(from, 0, 4, head);
    groups->d = f16_field(head[0], 0);
    LKS_NO_UNROLL
    for (size_t g = 0; g < LKS_PANEL_GROUPS; g++) {
        const ints scale = (field(head[1], 4 * g, 4) | field(head[0], 16 + 2 * g, 2) << 4) - 32;
        set_scales(&groups[g], scale, scale, 0);
        take_nibbles(&groups[g], from, 8 + 16 * g, &table);
    }
}

static void unpack_iq2_xxs(rows from, lks_unpacked_group *groups) {
    __m256i words[2 * LKS_PANEL_GROUPS];
    load_words(from, 2, (size_t)2 * LKS_PANEL_GROUPS, words);
    groups->d = f16_field(load_word(from, 0, 0), 0) * 0.125f;
    LKS_NO_UNROLL
    for (size_t g = 0; g < LKS_PANEL_GROUPS; g++) {
        const __m256i signs = iq2_signs(words[2 * g + 1]);
        const ints scale = 2 * field(words[2 * g + 1], 28, 4) + 1;
        set_scales(&groups[g], scale, scale, IQ2_OFFSET);
        LKS_UNROLL
        for (size_t entry = 0; entry < 4; entry++) {
            __m256i magnitudes[2], directions[2];
            iq2_entry(from, g, entry, signs, magnitudes, directions);
            for (size_t i = 0; i < 2; i++)
                groups[g].quads[2 * entry + i] = _mm256_add_epi8(
                    _mm256_sign_epi8(magnitudes[i], directions[i]), _mm256_set1_epi8(IQ2_OFFSET));
        }
    }
}

LKS_INLINE lks_code_runs unpack(lks_type_info type, rows from, size_t n_groups, lks_unpacked_group *groups) {
    if (type.block_weights == LKS_GROUP_WEIGHTS) {
        LKS_NO_UNROLL
        for (size_t g = 0; g < n_groups; g++, from.block += type.block_bytes)
            if (type.type == LKS_TYPE_Q8_0)
                unpack_q8_0(from, &groups[g]);
            else if (type.type == LKS_TYPE_MXFP4)
                unpack_mxfp4(from, &groups[g]);
            else
                unpack_nibble_block(type, from, &groups[g]);
        return type.type == LKS_TYPE_Q8_0 || type.has_table ? LKS_SIGNED_CODES : LKS_RUNS_OF_4;
    }
    switch (type.type) {
    case LKS_TYPE_Q2_K:
        unpack_q2_k(from, groups);
        return LKS_RUNS_OF_4;
    case LKS_TYPE_Q3_K:
        unpack_q3_k(from, groups);
        return LKS_RUNS_OF_4;
    case LKS_TYPE_Q6_K:
        unpack_q6_k(from, groups);
        return LKS_RUNS_OF_2;
    case LKS_TYPE_IQ4_XS:
        unpack_iq4_xs(from, groups);
        return LKS_SIGNED_CODES;
    case LKS_TYPE_IQ2_XXS:
        unpack_iq2_xxs(from, groups);
        return LKS_RUNS_OF_1;
    default:
        unpack_q4_k(from, type.type == LKS_TYPE_Q5_K, groups);
        return LKS_RUNS_OF_4;
    }
}

lks_code_runs lks_unpack_panel(lks_type type, const uint8_t *blocks, size_t row_bytes, size_t n_groups,
                               lks_unpacked_group *groups) {
    lks_code_runs runs = LKS_SIGNED_CODES;
    switch (type) {
#define LKS_WITH_TRAITS(traits) runs = unpack(traits, (rows){blocks, row_bytes}, n_groups, groups)
        LKS_QUANT_TYPES(LKS_TRAITS_CASE)
        LKS_BANK_TYPES(LKS_TRAITS_CASE)
#undef LKS_WITH_TRAITS
    default:
        break;
    }
    return runs;
}
