/* kernels/gpu/indexer.cuh: what an arithmetic needs in order to score index rows. */
#pragma once

#include "kernels/gpu/latent.cuh"

namespace lks {

struct index_job {
    sequence_state state;
    lks_latent_form form;
    lks_indexer op;
    /* With zeros in the heads that are not there. f16 is [row][LKS_MAX_INDEX_HEADS][LKS_INDEX_DIM], and f32
     * [row][LKS_INDEX_DIM / 4][LKS_MAX_INDEX_HEADS][4]. */
    void *queries;
    bool has_f16_queries;
    float *scores; /* [row - first_row][pitch] */
    uint32_t pitch, first_row, end_row;

    /* 0 for a row that sees them all. */
    __device__ uint32_t n_candidates(uint32_t row) const {
        uint32_t count = min((state.plan.rows[row].position + 1) / LKS_INDEXED_RATIO, pitch);
        return count > op.n_chosen ? count : 0;
    }
    __device__ float *scores_of(uint32_t row) const {
        return scores + (size_t)(row - first_row) * pitch;
    }
    __device__ const float *index_row(uint8_t *page, uint32_t j) const {
        return compressed_row(page, op.page_offset, LKS_INDEXED_RATIO,
                              lks_latent_width(form.rounds, LKS_INDEX_DIM), j);
    }
};

} // namespace lks
