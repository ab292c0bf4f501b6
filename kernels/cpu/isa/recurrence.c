/* Gated DeltaNet, a row at a time. */
#include "kernels/cpu/isa/lanes.h"

_Static_assert(LKS_RECURRENT_CHAINS == LKS_LANES, "a chain is a lane");

void LKS_ISA(convolve)(float *restrict y, const float *const *rows, const float *restrict weights,
                       size_t n_taps, size_t count) {
    memset(y, 0, count * sizeof *y);
    for (size_t tap = 0; tap < n_taps; tap++) {
        const float *restrict x = rows[tap];
        for (size_t i = 0; x && i < count; i++)
            y[i] = fmaf(weights[i * n_taps + tap], x[i], y[i]);
    }
    for (size_t i = 0; i < count; i++)
        y[i] = lks_swiglu(y[i], 1.0f);
}

void LKS_ISA(advance_matrix)(float *matrix, size_t n_values, size_t key_dim, const lks_delta_row *row) {
    const float *query = row->query ? row->query : row->key;
    const lks_lanes decay = lks_lanes_all(row->decay);
    float changes[LKS_RECURRENT_VALUES];
    for (size_t j = 0; j < n_values; j++) {
        lks_lanes sums = {0};
        for (size_t i = 0; i < key_dim; i += LKS_LANES)
            sums = lks_lanes_fma(lks_lanes_load(matrix + j * key_dim + i) * decay,
                                 lks_lanes_load(row->key + i), sums);
        changes[j] = (row->values[j] - (lks_lanes_halve(sums) + 0.0f)) * row->strength;
    }
    for (size_t j = 0; j < n_values; j++, matrix += key_dim) {
        const lks_lanes change = lks_lanes_all(changes[j]);
        lks_lanes sums = {0};
        for (size_t i = 0; i < key_dim; i += LKS_LANES) {
            const lks_lanes next =
                lks_lanes_fma(lks_lanes_load(row->key + i), change, lks_lanes_load(matrix + i) * decay);
            lks_lanes_store(matrix + i, next);
            sums = lks_lanes_fma(next, lks_lanes_load(query + i), sums);
        }
        if (row->query)
            row->outputs[j] = lks_lanes_halve(sums) + 0.0f;
    }
}
