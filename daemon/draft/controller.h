/* daemon/draft/controller.h: chooses how many tokens to draft, from how often drafts have been right and what
 * steps have cost. It is arithmetic on what it is told, and no choice of its can change a reply. */
#ifndef LKS_DAEMON_DRAFT_CONTROLLER_H
#define LKS_DAEMON_DRAFT_CONTROLLER_H

#include <stdbool.h>

#include "daemon/draft/costs.h"

#define LKS_STREAK_CLASSES 7

/* How often a guess was right, by the streak of right ones that it followed. Starts zeroed. */
typedef struct {
    float right[LKS_STREAK_CLASSES], all[LKS_STREAK_CLASSES];
} lks_record_of_guesses;

/* A request's own record counts most. The shared one, of all requests, stands in until it has one. */
typedef struct {
    lks_record_of_guesses own, *shared;
    float hope; /* the chance of a guess that follows no streak, before anything is known */
} lks_odds;

void lks_odds_note(lks_odds *odds, uint32_t streak, bool was_right);
/* For a record that may be out of date. */
void lks_record_fade(lks_record_of_guesses *record);

typedef enum { LKS_DRAFTS_FREE, LKS_DRAFTS_IN_ONE_PASS, LKS_DRAFTS_ONE_BY_ONE } lks_draft_price;

/* One lane, as its last step found it. */
typedef struct {
    lks_costs steps, drafts;  /* of the target's passes, and of one of the drafter's */
    double pause;             /* seconds between steps when the next cannot be queued ahead */
    double pass_guess;        /* the drafter's pass in plain steps, until it is measured */
    bool drafter_hides_pause; /* the step that verifies its drafts is queued while it proposes them */
    uint32_t chunk, n_streams;
    uint32_t n_hopeful; /* of those, with a fair chance of a right draft */
    uint64_t keys;
    uint32_t idle_tokens;        /* made without a worker's drafts, since the last probe */
    uint32_t n_probes, n_misses; /* in all, and since one was right */
} lks_pace;

bool lks_is_hopeful(const lks_odds *odds, uint32_t streak);
/* The rows of a step that decoding leaves for drafts. */
uint32_t lks_spare_rows(const lks_pace *pace);
/* The number of drafts, from 0 to `most`, that gives the lane the most tokens a second. */
uint32_t lks_choose_width(const lks_pace *pace, lks_draft_price price, const lks_odds *odds, uint32_t streak,
                          uint32_t most);
/* The lane's idle tokens after which one request tries `width` again, so that it costs at most 1%. */
uint32_t lks_probe_interval(const lks_pace *pace, lks_draft_price price, uint32_t width);

#endif
