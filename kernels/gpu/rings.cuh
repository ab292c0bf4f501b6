/* kernels/gpu/rings.cuh: finds a sequence's earlier rows, in the step, a checkpoint, its seat or its pages.
 */
#pragma once

#include "kernels/gpu/device.cuh"

namespace lks {

struct sequence_state {
    step_plan plan;

    __device__ span_plan span_of(uint32_t row) const {
        return plan.spans[plan.rows[row].span];
    }

    __device__ float *seat_row(const lks_ring &ring, const span_plan &span, uint32_t position) const {
        return reinterpret_cast<float *>(span.seat + ring.seat_offset) +
               (size_t)(position % lks_ring_rows(ring.reach)) * ring.width;
    }

    __device__ float *saved_row(const lks_ring &ring, uint8_t *checkpoint, uint32_t saved_at,
                                uint32_t position) const {
        return reinterpret_cast<float *>(checkpoint + ring.checkpoint_offset) +
               (size_t)(position + ring.n_saved - saved_at) * ring.width;
    }

    __device__ const float *ring_row(const lks_ring &ring, const span_plan &span, uint32_t position) const {
        if (position >= span.position)
            return row_of(ring.fresh, span.first_row + position - span.position);
        return span.restored ? saved_row(ring, span.restored, span.position, position)
                             : seat_row(ring, span, position);
    }

    __device__ uint8_t *const *page_table(const span_plan &span) const {
        return plan.header->pages + span.pages;
    }
};

/* width is in words. */
__device__ __forceinline__ float *compressed_row(uint8_t *page, size_t page_offset, uint32_t ratio,
                                                 uint32_t width, uint32_t j) {
    return reinterpret_cast<float *>(page + page_offset) + j % lks_compressed_per_page(ratio) * width;
}

inline sequence_state current_state(const lks_device *device) {
    return {device->plan};
}

/* Refuses the operation unless the ring lies within a seat and a checkpoint. */
bool ring_fits(lks_device *device, const lks_ring &ring);

} // namespace lks
