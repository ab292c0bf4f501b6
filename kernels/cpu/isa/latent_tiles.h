/* kernels/cpu/isa/latent_tiles.h: some heads against vectors that are both keys and values. A tile is widened
 * once, and serves as keys, with a lane for each head, and as values, with a lane for each output. */
#ifndef LKS_KERNELS_CPU_ISA_LATENT_TILES_H
#define LKS_KERNELS_CPU_ISA_LATENT_TILES_H

#include "kernels/cpu/isa/floats.h"
#include "kernels/cpu/isa/softmax.h"

#define LKS_LATENT_STRIDE (LKS_MAX_LATENT_DIM + 16) /* padded, or rows would share cache sets */

typedef float lks_latent_queries[LKS_MAX_LATENT_DIM * LKS_BLOCK_HEADS]; /* [element][head] */

typedef struct {
    _Alignas(64) lks_latent_queries queries;
    float tile[LKS_TILE_KEYS * LKS_LATENT_STRIDE];
    float scores[LKS_TILE_KEYS * LKS_BLOCK_HEADS], weights[LKS_BLOCK_HEADS * LKS_TILE_KEYS];
    /* Of the part. */
    float outs[LKS_BLOCK_HEADS * LKS_LATENT_STRIDE], tops[LKS_BLOCK_HEADS];
    lks_lanes masses[LKS_BLOCK_HEADS];
    size_t n_heads, dim;
} lks_latent_work;

/* Takes a query for each head from the rows of `outs`. */
void LKS_ISA(take_queries)(lks_latent_queries queries, lks_latent_work *work);
void LKS_ISA(start_latent_part)(lks_latent_work *work);
/* Sets weights[head][key] to the products with the tile's first keys. */
void LKS_ISA(score_latent_tile)(lks_latent_work *work, const lks_latent_queries queries, size_t n_keys);
/* Goes on with each head's chains of weights times keys. */
void LKS_ISA(add_latent_tile)(lks_latent_work *work, size_t n_keys);
/* Both, with the softmax between. `present` has a bit for each key, and is not 0. Keys between are finite. */
void LKS_ISA(attend_latent_tile)(lks_latent_work *work, uint64_t present);

#endif
