/* kernels/mla/cpu_tokens.h: the single-threaded kernels of sparse MLA, built once for each instruction set.
 */
#ifndef LKS_KERNELS_MLA_CPU_TOKENS_H
#define LKS_KERNELS_MLA_CPU_TOKENS_H

#include "kernels/mla/job.h"

typedef struct lks_mla_scratch lks_mla_scratch; /* of one thread, aligned to 64 bytes */

typedef struct {
    size_t scratch_bytes;
    /* o and lse of up to LKS_BLOCK_HEADS heads. */
    void (*attend)(const lks_mla_job *job, uint32_t token, uint32_t first_head, lks_mla_scratch *scratch);
    /* The deltas, dq and partials of the token that has this place in its batch. */
    void (*differentiate)(const lks_mla_job *job, uint32_t token, uint32_t place, lks_mla_scratch *scratch);
    float (*dsink)(const lks_mla_job *job, uint32_t head);
} lks_mla_cpu_kernels;

extern const lks_mla_cpu_kernels lks_plain_mla, lks_fma_mla, lks_avx2_mla;

#endif
