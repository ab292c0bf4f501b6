#include "kernels/cpu/isa/isa.h"

#define QUOTE(name) #name
#define TEXT_OF(macro) QUOTE(macro)

const lks_cpu_kernels LKS_ISA(kernels) = {
    .name = TEXT_OF(LKS_ISA_NAME),
    .dot = LKS_ISA(dot),
    .rms_norm = LKS_ISA(rms_norm),
    .swiglu = LKS_ISA(swiglu),
    .rope_angles = LKS_ISA(rope_angles),
    .rotate = LKS_ISA(rotate),
    .store_f16 = LKS_ISA(store_f16),
    .quantize = LKS_ISA(quantize),
    .multiply_floats = LKS_ISA(multiply_floats),
    .multiply_blocks = LKS_ISA(multiply_blocks),
#if defined(LKS_ISA_AVX2) && !defined(LKS_ISA_AVX512)
    .multiply_abreast = LKS_ISA(multiply_abreast),
#endif
    .attend_part = LKS_ISA(attend_part),
    .fold = LKS_ISA(fold),
    .sample = LKS_BORROWED(sample),
    .route = LKS_BORROWED(route),
    .multiply_bank_floats = LKS_BORROWED(multiply_bank_floats),
    .multiply_bank_blocks = LKS_BORROWED(multiply_bank_blocks),
    .add_picks = LKS_BORROWED(add_picks),
    .collapse = LKS_BORROWED(collapse),
    .expand = LKS_BORROWED(expand),
    .pool = LKS_BORROWED(pool),
    .store_latent = LKS_BORROWED(store_latent),
    .prepare_index_queries = LKS_BORROWED(prepare_index_queries),
    .rank_index_rows = LKS_BORROWED(rank_index_rows),
    .attend_latent = LKS_BORROWED(attend_latent),
    .attend_latent_part = LKS_BORROWED(attend_latent_part),
    .fold_latent_parts = LKS_BORROWED(fold_latent_parts),
    .convolve = LKS_BORROWED(convolve),
    .advance_matrix = LKS_BORROWED(advance_matrix),
};
