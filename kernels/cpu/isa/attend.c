/* A block of queries against one part of the keys. A tile is one page, whose K is transposed so that a lane
 * is a key; V already has a lane for each output. */
#include "kernels/cpu/isa/softmax.h"

#define TURN_KEYS 16 /* transposed at once, 8 elements of each */

typedef struct {
    size_t begin, end;
} key_range;

typedef struct {
    uint16_t keys[LKS_MAX_HEAD_DIM][LKS_TILE_KEYS];
    float scores[LKS_BLOCK_QUERIES][LKS_TILE_KEYS];
    lks_lanes masses[LKS_BLOCK_QUERIES];
} workspace;

#ifdef LKS_ISA_AVX2
LKS_INLINE void turn_keys(uint16_t *to, const uint16_t *from, size_t width) {
    __m256i rows[8], mixed[8];
    LKS_UNROLL
    for (size_t key = 0; key < 8; key++)
        rows[key] = _mm256_loadu2_m128i((const __m128i *)(from + (key + 8) * width),
                                        (const __m128i *)(from + key * width));
    /* Three perfect shuffles transpose 8 x 8, in each half of the registers. */
    LKS_UNROLL
    for (size_t round = 0; round < 3; round++) {
        LKS_UNROLL
        for (size_t i = 0; i < 8; i++)
            mixed[i] = i % 2 ? _mm256_unpackhi_epi16(rows[i / 2], rows[i / 2 + 4])
                             : _mm256_unpacklo_epi16(rows[i / 2], rows[i / 2 + 4]);
        LKS_UNROLL
        for (size_t i = 0; i < 8; i++)
            rows[i] = mixed[i];
    }
    LKS_UNROLL
    for (size_t i = 0; i < 8; i++)
        _mm256_storeu_si256((__m256i *)(to + i * LKS_TILE_KEYS), rows[i]);
}
#else
LKS_INLINE void turn_keys(uint16_t *restrict to, const uint16_t *restrict from, size_t width) {
    for (size_t i = 0; i < 8; i++)
        for (size_t key = 0; key < TURN_KEYS; key++)
            to[i * LKS_TILE_KEYS + key] = from[key * width + i];
}
#endif

/* The keys of a tile that lie in [first, end), counted from the tile's start. */
static key_range clip(size_t tile, size_t first, size_t end) {
    size_t start = tile * LKS_TILE_KEYS;
    return (key_range){first > start ? first - start : 0,
                       end > start ? lks_min_size(end - start, LKS_TILE_KEYS) : 0};
}

/* Scores of hidden keys, which may be NaN, are computed too; `weigh` drops them. */
static void score_tile(const lks_query_block *block, size_t page, key_range visible, workspace *work) {
    const size_t width = lks_kv_row_width((uint32_t)block->head_dim);
    const size_t first = visible.begin / TURN_KEYS * TURN_KEYS;
    const uint16_t *keys = (const uint16_t *)(block->keys + page);
    size_t key = first;
    for (; key < visible.end; key += TURN_KEYS) {
        lks_touch_lines(keys + key * width, TURN_KEYS * width * sizeof *keys);
        for (size_t i = 0; i < width; i += 8)
            turn_keys(&work->keys[i][key], keys + key * width + i, width);
    }
    memset(work->scores, 0, block->n_queries * sizeof work->scores[0]);
    lks_chains chains = {.weights = (const uint8_t *)&work->keys[0][first],
                         .upcoming = block->values + page + first * width * sizeof(uint16_t),
                         .x = (const float *)block->q,
                         .sums = (float *)work->scores + first,
                         .weight_stride = LKS_TILE_KEYS,
                         .x_stride = sizeof block->q[0] / sizeof(float),
                         .sums_stride = LKS_TILE_KEYS,
                         .depth = block->head_dim,
                         .n_rows = block->n_queries,
                         .n_lanes = key - first};
    LKS_ISA(run_chains)(LKS_TYPE_F16, &chains);
}

static void weigh(float *restrict scores, key_range visible, lks_partial *restrict partial, lks_lanes *masses,
                  size_t width) {
    if (visible.begin >= visible.end) {
        memset(scores, 0, LKS_TILE_KEYS * sizeof *scores);
        return;
    }
    lks_weigh_tile(scores, (int)visible.begin, (int)visible.end, &partial->top, masses, partial->out, width);
}

/* Reads only the values that some query of the block sees. Those have been written, and so are finite. */
static void attend_tile(const lks_query_block *block, size_t tile, workspace *work, lks_partial *partials) {
    const key_range visible = clip(tile, block->first_key[0], block->end_key[block->n_queries - 1]);
    if (visible.begin >= visible.end)
        return;
    const size_t page = block->pages[tile] * block->page_bytes,
                 width = lks_kv_row_width((uint32_t)block->head_dim);
    score_tile(block, page, visible, work);
    for (size_t query = 0; query < block->n_queries; query++)
        weigh(work->scores[query], clip(tile, block->first_key[query], block->end_key[query]),
              &partials[query], &work->masses[query], width);
    const bool is_last = (tile + 1) * LKS_TILE_KEYS >= block->end_key[block->n_queries - 1];
    lks_chains chains = {.weights = block->values + page + visible.begin * width * sizeof(uint16_t),
                         .upcoming =
                             is_last ? NULL : block->keys + block->pages[tile + 1] * block->page_bytes,
                         .x = (const float *)work->scores + visible.begin,
                         .sums = (float *)partials,
                         .weight_stride = width,
                         .x_stride = LKS_TILE_KEYS,
                         .sums_stride = sizeof *partials / sizeof(float),
                         .depth = visible.end - visible.begin,
                         .n_rows = block->n_queries,
                         .n_lanes = width};
    LKS_ISA(run_chains)(LKS_TYPE_F16, &chains);
}

void LKS_ISA(attend_part)(const lks_query_block *block, uint32_t part, lks_partial *partials) {
    const size_t part_tiles = LKS_PART_KEYS / LKS_TILE_KEYS;
    _Alignas(64) workspace work;
    for (size_t query = 0; query < block->n_queries; query++) {
        lks_partial_clear(&partials[query], block->head_dim);
        work.masses[query] = lks_lanes_all(0.0f);
    }
    for (size_t tile = part * part_tiles; tile < (part + 1) * part_tiles; tile++)
        attend_tile(block, tile, &work, partials);
    for (size_t query = 0; query < block->n_queries; query++)
        partials[query].mass = lks_lanes_halve(work.masses[query]);
}

void LKS_ISA(fold)(lks_partial *restrict total, const lks_partial *restrict part, size_t head_dim) {
    if (part->mass != 0.0f)
        lks_fold_part(&total->top, &total->mass, total->out, part->top, part->mass, part->out, head_dim);
}
