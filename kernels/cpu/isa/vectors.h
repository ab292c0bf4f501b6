/* kernels/cpu/isa/vectors.h: the steps that latent vectors, index rows and their queries share. */
#ifndef LKS_KERNELS_CPU_ISA_VECTORS_H
#define LKS_KERNELS_CPU_ISA_VECTORS_H

#include "kernels/cpu/isa/floats.h"

typedef struct {
    float angles[LKS_MAX_ROTATED_DIM]; /* cosines, then sines */
    size_t n_pairs;
} lks_turn;

lks_turn LKS_ISA(turn_at)(const lks_latent_form *form, uint32_t position);
/* Turns the last pairs of x, forwards with a direction of 1 and back with -1. */
void LKS_ISA(turn_pairs)(float *x, size_t dim, const lks_turn *turn, float direction);
/* The Walsh-Hadamard transform and FP4, on LKS_INDEX_DIM elements. */
void LKS_ISA(round_index)(float *x);

#endif
