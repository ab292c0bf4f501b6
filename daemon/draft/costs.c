#include "daemon/draft/costs.h"

#include <stdbool.h>

#define KEYS_AT_DEPTH_1 1024
#define FIRST_SAMPLES 3 /* a new shape is slow while it is recorded, so the least of these counts */
#define LIFETIME 4096   /* in steps: a width that once looked slow is tried again after it */

static uint32_t depth_of(uint64_t keys) {
    uint32_t depth = 0;
    for (; keys >= KEYS_AT_DEPTH_1 && depth + 1 < LKS_COST_DEPTHS; keys /= 2)
        depth++;
    return depth;
}

/* Cells end at 1, 2, 3, 4, 6, 8, 12, 16 and so on, since kernels change after powers of two. */
static uint32_t width_of(uint32_t rows) {
    uint32_t width = 0;
    for (; rows > 4 && width + 6 <= LKS_COST_WIDTHS; rows = (rows + 1) / 2)
        width += 2;
    return width + (rows > 4 ? 4 : rows) - 1;
}

static bool is_fresh(const lks_costs *costs, const lks_cost *cell) {
    return costs->clock - cell->measured_at < LIFETIME;
}

/* Noise only ever slows a pass, so an estimate falls quickly and rises slowly. */
void lks_costs_note(lks_costs *costs, uint64_t keys, uint32_t rows, double seconds) {
    lks_cost *cell = &costs->cells[depth_of(keys)][width_of(rows)];
    if (cell->n_samples == 0 || !is_fresh(costs, cell))
        *cell = (lks_cost){.rows = rows, .seconds = seconds};
    double expected = cell->seconds * (costs->fixed_rows + rows) / (costs->fixed_rows + cell->rows);
    if (cell->n_samples < FIRST_SAMPLES) {
        cell->n_samples++;
        cell->seconds = seconds < expected ? seconds : expected;
    } else if (seconds < expected) {
        cell->seconds = expected - (expected - seconds) / 4;
    } else {
        cell->seconds = expected + ((seconds < 2 * expected ? seconds : 2 * expected) - expected) / 16;
    }
    cell->rows = rows;
    cell->measured_at = ++costs->clock;
}

void lks_costs_age(lks_costs *costs) {
    costs->clock++;
}

void lks_costs_curve(const lks_costs *costs, uint64_t keys, lks_cost_curve *curve) {
    curve->n_points = 0;
    curve->fixed_rows = costs->fixed_rows;
    for (int turn = 0, own = (int)depth_of(keys); curve->n_points == 0 && turn < 2 * LKS_COST_DEPTHS;
         turn++) {
        int depth = own + (turn % 2 ? -(turn + 1) / 2 : turn / 2);
        for (uint32_t width = 0; depth >= 0 && depth < LKS_COST_DEPTHS && width < LKS_COST_WIDTHS; width++) {
            const lks_cost *cell = &costs->cells[depth][width];
            if (cell->n_samples == FIRST_SAMPLES && is_fresh(costs, cell))
                curve->points[curve->n_points++] = cell;
        }
    }
}

/* Outside what has been measured it errs on the cheap side, so that both wider and narrower passes get tried.
 */
double lks_cost_at(const lks_cost_curve *curve, uint32_t rows) {
    if (curve->n_points == 0)
        return 0;
    uint32_t at = 0;
    while (at + 1 < curve->n_points && curve->points[at]->rows < rows)
        at++;
    const lks_cost *above = curve->points[at], *below = curve->points[at > 0 ? at - 1 : 0];
    if (above->rows < rows)
        return above->seconds * (curve->fixed_rows + rows) / (curve->fixed_rows + above->rows);
    if (at == 0)
        return above->seconds * rows / above->rows;
    return below->seconds +
           (above->seconds - below->seconds) * (rows - below->rows) / (above->rows - below->rows);
}
