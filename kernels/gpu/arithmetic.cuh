/* kernels/gpu/arithmetic.cuh: what the shared code asks of an arithmetic. */
#pragma once

#include "kernels/backend.h"

namespace lks {

struct upload;
struct routing;
struct expert_plan;
struct mixture;
struct index_job;

/* Kernels that write the operand are templates instead, on a class Out that has:
 *   element                       float or __half, which is also the type of attention's queries
 *   rows                          how many there are
 *   of(device)                    the device's operand
 *   blocks_per_row(dim)           that may share the columns in write_row
 *   write_row<Kept>(dim, value)   a block of row_threads writes value(col), a pair, into row blockIdx.x
 *   swiglu(gate, up)
 *   query(value, scale)           as attention will read it
 *   average(sums, mass)           a pair of attention's results
 *   store_bounded(row, col, pair), finish_bounded_row(row, cols)     for rows that need no scale */
struct arithmetic {
    const char *name;
    uint32_t version;
    size_t element_bytes, segment_sum_bytes;
    bool rounds_to_int8;
    uint32_t thresholds[LKS_MAX_THRESHOLDS]; /* up to the first 0 */

    bool (*start)(lks_device *device, lks_fault *fault); /* or NULL */
    void (*pack_rows)(lks_device *device, const upload &rows);
    /* The most (row, query head) pairs in an item of attention. */
    uint32_t (*item_pairs)(const lks_device *device, const lks_step *step);
    void (*route_rows)(lks_device *device, const mixture &layer, const routing &job);
    /* The most pairs in an item of one expert. */
    uint32_t (*expert_pairs)(const lks_device *device, uint32_t n_experts, uint32_t n_pairs);
    /* Gives each of the plan's n_sorted pairs its output. */
    void (*run_experts)(lks_device *device, const mixture &layer, const expert_plan &plan, uint32_t n_sorted,
                        const lks_experts &experts);
    void (*score_index_rows)(lks_device *device, const index_job &job);
};

} // namespace lks
