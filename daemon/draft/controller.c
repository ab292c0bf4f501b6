#include "daemon/draft/controller.h"

#include <stddef.h>
#include <sys/param.h>

#define OWN_MEMORY 0.94f /* what is left of a record at each new guess */
#define SHARED_MEMORY 0.99f
#define SHARED_WEIGHT 2.0 /* in a request's own guesses */
#define HOPE_WEIGHT 4.0   /* in shared guesses */
#define DOUBT_PER_CLASS 0.7
#define FAIR_CHANCE 0.4
#define NEGLIGIBLE_CHANCE 0.02
#define LEAST_GAIN 1.02 /* drafting must beat the noise in the costs */
#define PROBE_SHARE 0.01
#define MOST_PROBE_THRIFT 4 /* each miss in a row makes probes rarer, up to this factor */
#define LEAST_PROBE_INTERVAL 16
#define MOST_PROBE_INTERVAL 4096

/* ---- Odds ---- */

/* 0, 1, 2-3, 4-7 and so on. */
static size_t class_of(uint32_t streak) {
    size_t found = 0;
    for (; streak > 0 && found + 1 < LKS_STREAK_CLASSES; streak /= 2)
        found++;
    return found;
}

/* The other classes fade too, or one that began unluckily would never be reached again. */
static void add_guess(lks_record_of_guesses *record, size_t at, bool was_right, float memory) {
    for (size_t i = 0; i < LKS_STREAK_CLASSES; i++) {
        float kept = i == at ? memory : 1 - (1 - memory) / LKS_STREAK_CLASSES;
        record->right[i] *= kept;
        record->all[i] *= kept;
    }
    record->right[at] += (float)was_right;
    record->all[at] += 1;
}

void lks_odds_note(lks_odds *odds, uint32_t streak, bool was_right) {
    add_guess(&odds->own, class_of(streak), was_right, OWN_MEMORY);
    add_guess(odds->shared, class_of(streak), was_right, SHARED_MEMORY);
}

/* A class without a record is taken to do somewhat better than the one before it. */
static double chance_of(const lks_odds *odds, uint32_t streak) {
    size_t at = class_of(streak);
    double shared = 0;
    for (size_t i = 0; i <= at; i++) {
        double hope = i == 0 ? odds->hope : 1 - (1 - shared) * DOUBT_PER_CLASS;
        shared = (odds->shared->right[i] + HOPE_WEIGHT * hope) / (odds->shared->all[i] + HOPE_WEIGHT);
    }
    return (odds->own.right[at] + SHARED_WEIGHT * shared) / (odds->own.all[at] + SHARED_WEIGHT);
}

void lks_record_fade(lks_record_of_guesses *record) {
    for (size_t at = 0; at < LKS_STREAK_CLASSES; at++) {
        record->right[at] /= 2;
        record->all[at] /= 2;
    }
}

bool lks_is_hopeful(const lks_odds *odds, uint32_t streak) {
    return chance_of(odds, streak) >= FAIR_CHANCE;
}

/* ---- Widths ---- */

typedef struct {
    lks_cost_curve steps, drafts;
    lks_draft_price price;
    uint32_t n_streams;
    double pause, unmeasured_pass;
} prices;

/* Before its first step, a lane counts as having one. */
static uint32_t streams_of(const lks_pace *pace) {
    return MAX(pace->n_streams, 1);
}

static void find_prices(const lks_pace *pace, lks_draft_price price, prices *found) {
    found->price = price;
    found->n_streams = streams_of(pace);
    found->pause = price != LKS_DRAFTS_FREE && pace->drafter_hides_pause ? 0 : pace->pause;
    lks_costs_curve(&pace->steps, pace->keys, &found->steps);
    found->drafts.n_points = 0;
    if (price != LKS_DRAFTS_FREE)
        lks_costs_curve(&pace->drafts, pace->keys, &found->drafts);
    found->unmeasured_pass = price != LKS_DRAFTS_FREE && found->drafts.n_points == 0 ? pace->pass_guess : 0;
}

/* In plain steps, for n_drafting of the streams. Until a step has been measured, only the guess is left. */
static double cycle_cost(const prices *at, uint32_t n_drafting, uint32_t width) {
    uint32_t rows = at->n_streams + n_drafting * width;
    double plain = lks_cost_at(&at->steps, at->n_streams);
    if (plain <= 0)
        return (at->steps.fixed_rows + rows) / (at->steps.fixed_rows + at->n_streams);
    uint32_t n_passes = at->price == LKS_DRAFTS_ONE_BY_ONE ? width : 1;
    uint32_t pass_rows = at->price == LKS_DRAFTS_ONE_BY_ONE ? n_drafting : n_drafting * (width + 1);
    double drafting = n_passes * (lks_cost_at(&at->drafts, pass_rows) + at->unmeasured_pass * plain);
    double verifying = lks_cost_at(&at->steps, rows);
    return ((verifying > plain ? verifying : plain) + drafting + at->pause) / plain;
}

uint32_t lks_spare_rows(const lks_pace *pace) {
    uint32_t n_streams = streams_of(pace);
    return pace->chunk > n_streams ? pace->chunk - n_streams : 0;
}

/* It supposes that every hopeful stream does as this one does, since they share a pass's fixed cost. */
uint32_t lks_choose_width(const lks_pace *pace, lks_draft_price price, const lks_odds *odds, uint32_t streak,
                          uint32_t most) {
    prices at;
    find_prices(pace, price, &at);
    uint32_t n_drafting = pace->n_hopeful && lks_is_hopeful(odds, streak) ? pace->n_hopeful : 1, chosen = 0;
    most = MIN(most, lks_spare_rows(pace) / n_drafting);
    double best = LEAST_GAIN, chance = 1, expected = 0;
    for (uint32_t width = 1; width <= most && chance > NEGLIGIBLE_CHANCE; width++) {
        chance *= chance_of(odds, streak + width - 1);
        expected += chance;
        double gain = (1 + expected * n_drafting / at.n_streams) / cycle_cost(&at, n_drafting, width);
        if (gain > best) {
            best = gain;
            chosen = width;
        }
    }
    return chosen;
}

uint32_t lks_probe_interval(const lks_pace *pace, lks_draft_price price, uint32_t width) {
    prices at;
    find_prices(pace, price, &at);
    at.pause += pace->pause; /* nothing is queued behind the step that verifies either */
    double interval = (cycle_cost(&at, 1, width) - 1) * at.n_streams / PROBE_SHARE;
    interval *= MAX(1, MIN(pace->n_misses, MOST_PROBE_THRIFT));
    return interval < LEAST_PROBE_INTERVAL  ? LEAST_PROBE_INTERVAL
           : interval > MOST_PROBE_INTERVAL ? MOST_PROBE_INTERVAL
                                            : (uint32_t)interval;
}
