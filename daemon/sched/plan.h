/* daemon/sched/plan.h: decides what a lane's next step holds. A pure function: it changes nothing, and knows
 * no clock, socket or device. */
#ifndef LKS_DAEMON_SCHED_PLAN_H
#define LKS_DAEMON_SCHED_PLAN_H

#include "daemon/sched/sequence.h"

/* rows[i] comes as all that seqs[i] (oldest first) could run, drafts included, and leaves as what it runs.
 * Decodes may pass the chunk, and then a prompt still gets one row. At most `parallel` sequences run. */
void lks_sched_plan(const lks_seq *const *seqs, size_t n, uint32_t chunk, uint32_t parallel, uint32_t *rows);

#endif
