/* daemon/api/metrics.h: what the daemon counts about requests, and GET /metrics. */
#ifndef LKS_DAEMON_API_METRICS_H
#define LKS_DAEMON_API_METRICS_H

#include "daemon/engine/engine.h"
#include "proto/buffer.h"

#define LKS_HISTOGRAM_BUCKETS 16
#define LKS_MOST_TALLIES 256

typedef struct {
    uint64_t counts[LKS_HISTOGRAM_BUCKETS]; /* the last has no bound */
    double sum;
} lks_histogram;

/* Starts zeroed. */
typedef struct {
    lks_histogram first_token, whole_request;
    struct lks_tally {
        const char *route;
        int status;
        uint64_t count;
    } tallies[LKS_MOST_TALLIES];
} lks_metrics;

void lks_histogram_add(lks_histogram *histogram, double seconds);
/* route is one of a few strings that last for ever, never a client's text. */
void lks_metrics_count(lks_metrics *metrics, const char *route, int status);
/* In Prometheus's text form. */
void lks_write_metrics(lks_buffer *out, const lks_metrics *metrics, const lks_engine_status *status,
                       const char *model);

#endif
