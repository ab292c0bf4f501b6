/* daemon/draft/costs.h: how long a pass takes, by its rows and by the keys that it attends to, as measured.
 */
#ifndef LKS_DAEMON_DRAFT_COSTS_H
#define LKS_DAEMON_DRAFT_COSTS_H

#include <stdint.h>

#define LKS_COST_DEPTHS 12
#define LKS_COST_WIDTHS 24

typedef struct {
    double rows, seconds;
    uint32_t n_samples;
    uint64_t measured_at;
} lks_cost;

/* Starts zeroed, but for fixed_rows. */
typedef struct {
    double fixed_rows; /* the guess for wider passes: a pass costs as much as this many rows more */
    lks_cost cells[LKS_COST_DEPTHS][LKS_COST_WIDTHS];
    uint64_t clock;
} lks_costs;

void lks_costs_note(lks_costs *costs, uint64_t keys, uint32_t rows, double seconds);
/* For a step that ran no such pass. */
void lks_costs_age(lks_costs *costs);

/* What is known at one depth, in order of rows. */
typedef struct {
    const lks_cost *points[LKS_COST_WIDTHS];
    uint32_t n_points;
    double fixed_rows;
} lks_cost_curve;

/* From the nearest depth that has been measured. Without one, the curve has no points and is 0 everywhere. */
void lks_costs_curve(const lks_costs *costs, uint64_t keys, lks_cost_curve *curve);
double lks_cost_at(const lks_cost_curve *curve, uint32_t rows);

#endif
