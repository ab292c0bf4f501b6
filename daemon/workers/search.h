/* daemon/workers/search.h: finds the best device where no --worker names one. */
#ifndef LKS_DAEMON_WORKERS_SEARCH_H
#define LKS_DAEMON_WORKERS_SEARCH_H

#include "proto/options.h"

/* It starts zeroed. */
typedef struct {
    size_t n_tried;    /* of lks_gpu_kinds */
    uint32_t index;    /* of the last one, within its kind */
    lks_error reasons; /* why the GPUs so far cannot be used */
    bool has_card;     /* for one of them, so the user will have expected it to work */
} lks_device_search;

/* The first GPU of the next kind that this build has a worker for, or else the CPU. */
lks_worker_option lks_search_next(lks_device_search *search);
/* The next device, after the last GPU has failed to open. It logs what the user should know of that. */
lks_worker_option lks_search_pass_over(lks_device_search *search, const lks_error *cause);

#endif
