/* Pooling, turning, rounding and storing one latent vector. */
#include "kernels/cpu/isa/vectors.h"

lks_turn LKS_ISA(turn_at)(const lks_latent_form *form, uint32_t position) {
    lks_turn turn = {.n_pairs = form->rotated_dim / 2};
    LKS_ISA(rope_angles)(turn.angles, position, form->frequencies, turn.n_pairs, 1.0f);
    return turn;
}

void LKS_ISA(turn_pairs)(float *restrict x, size_t dim, const lks_turn *restrict turn, float direction) {
    const size_t n_pairs = turn->n_pairs;
    x += dim - 2 * n_pairs;
    for (size_t i = 0; i < n_pairs; i++) {
        const float a = x[2 * i], b = x[2 * i + 1], cosine = turn->angles[i],
                    sine = turn->angles[n_pairs + i] * direction;
        x[2 * i] = fmaf(a, cosine, -(b * sine));
        x[2 * i + 1] = fmaf(b, cosine, a * sine);
    }
}

/* NaN is passed over. */
LKS_INLINE float largest_magnitude(const float *x, size_t count) {
    uint32_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t magnitude = lks_f32_bits(x[i]) & 0x7FFFFFFFu;
        magnitude = magnitude <= 0x7F800000u ? magnitude : 0;
        largest = magnitude > largest ? magnitude : largest;
    }
    return lks_f32_from_bits(largest);
}

/* Seven rounds that take neighbours, and put their sums in one half and their differences in the other, are
 * the butterflies 1, 2, ..., 64 apart, with loops that are all long enough for vectors. */
static void transform(float *restrict x) {
    enum { HALF = LKS_INDEX_DIM / 2 };
    float next[LKS_INDEX_DIM];
    LKS_NO_UNROLL
    for (size_t apart = 1; apart < LKS_INDEX_DIM; apart *= 2) {
        for (size_t i = 0; i < HALF; i++) {
            next[i] = x[2 * i] + x[2 * i + 1];
            next[HALF + i] = x[2 * i] - x[2 * i + 1];
        }
        memcpy(x, next, sizeof next);
    }
    for (size_t i = 0; i < LKS_INDEX_DIM; i++)
        x[i] *= LKS_HADAMARD_GAIN;
}

void LKS_ISA(round_index)(float *x) {
    transform(x);
    LKS_NO_UNROLL
    for (size_t first = 0; first < LKS_INDEX_DIM; first += LKS_FP4_GROUP) {
        const float largest = largest_magnitude(x + first, LKS_FP4_GROUP);
        for (size_t i = 0; i < LKS_FP4_GROUP; i++)
            x[first + i] = lks_round_index(x[first + i], largest);
    }
}

static void round_latent(float *x, size_t count) {
    for (size_t first = 0; first < count; first += LKS_FP8_GROUP) {
        const size_t end = lks_min_size(first + LKS_FP8_GROUP, count);
        const float largest = largest_magnitude(x + first, end - first);
        for (size_t i = first; i < end; i++)
            x[i] = lks_round_latent(x[i], largest);
    }
}

void LKS_ISA(store_latent)(void *row, float *x, const lks_latent_form *form, const lks_compressor *compressor,
                           uint32_t position) {
    const size_t dim = compressor->dim;
    const lks_turn turn = LKS_ISA(turn_at)(form, position);
    LKS_ISA(rms_norm)(x, x, compressor->norm, dim, form->norm_eps);
    LKS_ISA(turn_pairs)(x, dim, &turn, 1.0f);
    if (!form->rounds) {
        memcpy(row, x, dim * sizeof *x);
        return;
    }
    if (compressor->is_index)
        LKS_ISA(round_index)(x);
    else
        round_latent(x, dim - form->rotated_dim);
    LKS_ISA(store_f16)(row, x, dim);
}

void LKS_ISA(pool)(float *restrict y, const lks_pooled_slot *slots, size_t n_slots, size_t dim) {
    float tops[LKS_MAX_LATENT_DIM], masses[LKS_MAX_LATENT_DIM];
    for (size_t i = 0; i < dim; i++) {
        tops[i] = -INFINITY;
        y[i] = masses[i] = 0.0f;
    }
    for (const lks_pooled_slot *slot = slots; slot < slots + n_slots; slot++)
        for (size_t i = 0; i < dim; i++) {
            const float gate = slot->gates[i] + slot->biases[i];
            tops[i] = gate > tops[i] ? gate : tops[i];
        }
    for (const lks_pooled_slot *slot = slots; slot < slots + n_slots; slot++)
        for (size_t i = 0; i < dim; i++) {
            const float share = lks_exp2((slot->gates[i] + slot->biases[i] - tops[i]) * LKS_LOG2E);
            masses[i] += share;
            y[i] = fmaf(share, slot->values[i], y[i]);
        }
    for (size_t i = 0; i < dim; i++)
        y[i] /= masses[i];
}
