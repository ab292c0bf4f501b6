/* client/cli/check/report.h: the verdicts of `lockstep check`, as lines while it runs or as JSON at its end.
 */
#ifndef LKS_CLIENT_CLI_CHECK_REPORT_H
#define LKS_CLIENT_CLI_CHECK_REPORT_H

#include "client/cli/check/prover.h"

typedef enum { LKS_EQUAL, LKS_DIFFERENT, LKS_SKIPPED, LKS_RESULTS } lks_result;

typedef struct {
    json_t *paths; /* NULL when lines are printed instead */
    unsigned counts[LKS_RESULTS];
} lks_report;

/* Close the report whether or not this succeeds. */
bool lks_report_open(lks_report *report, bool is_json, lks_error *err);
bool lks_report_add(lks_report *report, const char *name, const lks_verdict *verdict, lks_error *err);
/* Tries and adds the prover's paths. With a title, which starts their names, it takes only those that depend
 * on a device's kernels. */
bool lks_report_paths(lks_report *report, lks_prover *prover, uint32_t extra_width, const char *title,
                      lks_error *err);
/* Fails if a path was different. */
bool lks_report_conclude(const lks_report *report, const lks_prover *prover, lks_error *err);
void lks_report_close(lks_report *report);

#endif
