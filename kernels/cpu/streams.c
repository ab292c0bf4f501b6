/* Hyper-connections. Threads share out single projections, so that even one row keeps them all busy. */
#include "kernels/cpu/device.h"

typedef struct {
    const lks_device *device;
    const lks_mixer *mixer;
    const float *streams;
    size_t n_gates;
} collapsing;

static const float *collapsed_row(const collapsing *job, size_t row) {
    size_t source = job->mixer->is_head ? job->device->step->output_rows[row] : row;
    return job->streams + source * LKS_STREAMS * job->mixer->dim;
}

/* After a row's gates comes its product with itself. */
static void project(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const collapsing *job = context;
    const size_t dim = job->mixer->dim;
    for (size_t item = begin; item < end; item++) {
        size_t row = item / (job->n_gates + 1), gate = item % (job->n_gates + 1);
        const float *x = collapsed_row(job, row);
        const float *other = gate < job->n_gates ? job->mixer->projection + gate * LKS_STREAMS * dim : x;
        float total = 0.0f;
        for (size_t stream = 0; stream < LKS_STREAMS; stream++)
            total += job->device->kernels->dot(other + stream * dim, x + stream * dim, dim);
        lks_stream_gates *gates = &job->device->gates[row];
        *(gate < job->n_gates ? &gates->values[gate] : &gates->squares) = total;
    }
}

static void collapse_rows(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const collapsing *job = context;
    const lks_device *device = job->device;
    for (size_t row = begin; row < end; row++)
        device->kernels->collapse(lks_operand_row(device, row), collapsed_row(job, row), job->mixer,
                                  &device->gates[row]);
}

void lks_cpu_collapse_streams(lks_device *device, const float *streams, const lks_mixer *mixer) {
    const uint32_t n_rows = mixer->is_head ? device->step->n_outputs : device->step->n_rows;
    if (mixer->dim == 0 || mixer->dim > device->limits.stream_dim)
        lks_cpu_fail(device, "a stream is %u wide, with room for %u", mixer->dim, device->limits.stream_dim);
    if (!lks_cpu_begin_operand(device, n_rows, mixer->dim))
        return;
    const uint32_t n_gates = mixer->is_head ? LKS_STREAMS : LKS_STREAM_GATES;
    const collapsing job = {device, mixer, streams, n_gates};
    lks_cpu_parallel(device, (lks_loop){project, &job, n_rows * (n_gates + 1), mixer->dim, 0});
    lks_cpu_parallel(device, (lks_loop){collapse_rows, &job, n_rows, mixer->dim + 2000, 0});
    device->gated_rows = mixer->is_head ? 0 : n_rows;
}

typedef struct {
    const lks_device *device;
    float *out;
    const float *in;
    size_t dim, out_stride;
} stream_job;

static void expand_rows(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const stream_job *job = context;
    for (size_t row = begin; row < end; row++)
        job->device->kernels->expand(job->out + row * job->out_stride, job->in + row * job->dim,
                                     &job->device->gates[row], job->dim);
}

void lks_cpu_expand_streams(lks_device *device, float *streams, const float *y, uint32_t dim) {
    if (device->gated_rows != device->step->n_rows)
        lks_cpu_fail(device, "streams are expanded without the gates of a collapse");
    lks_cpu_parallel(device, (lks_loop){expand_rows,
                                        &(stream_job){device, streams, y, dim, (size_t)LKS_STREAMS * dim},
                                        device->step->n_rows, (size_t)2 * dim, 0});
}

static void average_rows(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    _Static_assert(LKS_STREAMS == 4, "one term for each stream");
    const stream_job *job = context;
    const size_t dim = job->dim;
    for (size_t row = begin; row < end; row++) {
        const float *x = job->in + row * LKS_STREAMS * dim;
        for (size_t i = 0; i < dim; i++)
            job->out[row * job->out_stride + i] =
                (x[i] + x[dim + i] + x[2 * dim + i] + x[3 * dim + i]) / LKS_STREAMS;
    }
}

void lks_cpu_average_streams(lks_device *device, float *y, uint32_t y_stride, const float *streams,
                             uint32_t dim) {
    lks_cpu_parallel(device, (lks_loop){average_rows, &(stream_job){device, y, streams, dim, y_stride},
                                        device->step->n_rows, dim, 0});
}
