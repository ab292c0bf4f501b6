/* kernels/cpu/isa/isa.h: the kernels of the instruction set being compiled, LKS_ISA_NAME.
 * Each set's functions get its name in theirs, so that all can be linked into one program. */
#ifndef LKS_KERNELS_CPU_ISA_ISA_H
#define LKS_KERNELS_CPU_ISA_ISA_H

#include "kernels/cpu/kernels.h"

#define LKS_ISA_PASTE(isa, name) lks_##isa##_##name
#define LKS_ISA_EXPAND(isa, name) LKS_ISA_PASTE(isa, name)
#define LKS_ISA(name) LKS_ISA_EXPAND(LKS_ISA_NAME, name)

/* sums[row][lane] goes on as the chain of weights[k][lane] * x[row][k] over k < depth. */
typedef struct {
    const uint8_t *weights;
    const uint8_t *upcoming; /* as many bytes, to prefetch meanwhile; NULL for those just after the weights */
    const float *x;
    float *sums;
    size_t weight_stride, x_stride, sums_stride; /* in elements */
    size_t depth, n_rows;
    size_t n_lanes; /* up to LKS_MAX_HEAD_DIM: a multiple of 8, and of 32 for BF16 */
} lks_chains;

void LKS_ISA(run_chains)(lks_type type, const lks_chains *chains);

/* The AVX-512 set compiles only the kernels that gain from it, and borrows the others from AVX2. */
#ifdef LKS_ISA_AVX512
#define LKS_BORROWED(name) lks_avx2_##name
void lks_avx2_run_chains(lks_type type, const lks_chains *chains);
#else
#define LKS_BORROWED(name) LKS_ISA(name)
#endif

/* The members of lks_cpu_kernels. */
float LKS_ISA(dot)(const float *a, const float *b, size_t dim);
void LKS_ISA(rms_norm)(float *y, const float *x, const float *weight, size_t dim, float eps);
void LKS_ISA(swiglu)(float *y, const float *gate, const float *up, size_t dim, float limit);
void LKS_ISA(rope_angles)(float *angles, uint32_t position, const float *frequencies, size_t count,
                          float gain);
void LKS_ISA(rotate)(float *y, const float *x, const lks_rotation *rotation, float scale);
void LKS_ISA(store_f16)(uint16_t *row, const float *x, size_t head_dim);
void LKS_ISA(quantize)(const lks_int8_tile *tile, size_t row, const float *x, size_t cols,
                       size_t block_weights);
void LKS_ISA(multiply_floats)(const lks_matrix *matrix, const uint8_t *strip, const float *x, size_t x_stride,
                              size_t n_rows, lks_strip_sums *totals);
void LKS_ISA(multiply_blocks)(const lks_matrix *matrix, const uint8_t *strip, const lks_int8_tile *tile,
                              lks_strip_sums *totals);
void LKS_ISA(multiply_abreast)(const uint8_t *const *strips, size_t cols, const lks_int8_tile *tile,
                               lks_strip_sums *totals);
void LKS_ISA(attend_part)(const lks_query_block *block, uint32_t part, lks_partial *partials);
void LKS_ISA(fold)(lks_partial *total, const lks_partial *part, size_t head_dim);
void LKS_BORROWED(sample)(const lks_draw *draw, lks_sample *sample);
void LKS_BORROWED(route)(const lks_router *router, const float *logits, const float *fixed, lks_pick *picks);
void LKS_BORROWED(multiply_bank_floats)(const lks_bank_product *product, lks_strip_sums *totals);
void LKS_BORROWED(multiply_bank_blocks)(const lks_bank_product *product, lks_strip_sums *totals);
void LKS_BORROWED(add_picks)(float *y, const float *outputs, const lks_pick *picks, size_t n_picks,
                             size_t dim, bool accumulate);
void LKS_BORROWED(collapse)(float *y, const float *streams, const lks_mixer *mixer, lks_stream_gates *gates);
void LKS_BORROWED(expand)(float *streams, const float *y, const lks_stream_gates *gates, size_t dim);
void LKS_BORROWED(pool)(float *y, const lks_pooled_slot *slots, size_t n_slots, size_t dim);
void LKS_BORROWED(store_latent)(void *row, float *x, const lks_latent_form *form,
                                const lks_compressor *compressor, uint32_t position);
void LKS_BORROWED(prepare_index_queries)(lks_index_queries *queries, const lks_latent_form *form,
                                         const lks_indexer *indexer, size_t row, uint32_t position);
void LKS_BORROWED(rank_index_rows)(uint32_t *ranks, const lks_index_queries *queries,
                                   const lks_paged_rows *rows, uint32_t first, uint32_t end);
void LKS_BORROWED(attend_latent)(float *y, const lks_latent_heads *heads);
void LKS_BORROWED(attend_latent_part)(float *partials, size_t head_stride, const lks_latent_heads *heads,
                                      uint32_t part);
void LKS_BORROWED(fold_latent_parts)(float *y, const float *partials, size_t head_stride,
                                     const lks_latent_heads *heads);
void LKS_BORROWED(convolve)(float *y, const float *const *rows, const float *weights, size_t n_taps,
                            size_t count);
void LKS_BORROWED(advance_matrix)(float *matrix, size_t n_values, size_t key_dim, const lks_delta_row *row);

#endif
