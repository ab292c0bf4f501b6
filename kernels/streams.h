/* kernels/streams.h: hyper-connections, in which the residual is rows of [LKS_STREAMS][dim]. */
#ifndef LKS_KERNELS_STREAMS_H
#define LKS_KERNELS_STREAMS_H

#include "kernels/rows.h"

#define LKS_STREAMS 4
/* Pre, post, and the carrying matrix. */
#define LKS_STREAM_GATES (2 * LKS_STREAMS + LKS_STREAMS * LKS_STREAMS)

typedef struct {
    const float *projection; /* [gates][LKS_STREAMS * dim] */
    const float *base;       /* [gates] */
    const float *scales;     /* [3], or [1] in a head */
    const float *norm;       /* [dim] */
    uint32_t dim;            /* a multiple of 4 */
    uint32_t iterations;     /* of Sinkhorn's, at least 1 */
    float eps, norm_eps;
    bool is_head; /* it has only the LKS_STREAMS pre gates, and takes the step's output rows */
} lks_mixer;

#endif
