/* kernels/cuda/run.cu: runs a step, through a CUDA graph when one of its shape has been recorded. */
#include "kernels/cuda/ops.cuh"

namespace lks {
namespace {

void forget(graph_entry *entry) {
    if (entry->graph)
        cudaGraphExecDestroy(entry->graph);
    *entry = {};
}

cudaGraphExec_t record(lks_device *device, const lks_step *step, lks_pass pass, void *model) {
    /* Thread-local mode lets the threads that copy and pin pages carry on meanwhile. */
    if (!note(device, cudaStreamBeginCapture(device->stream, cudaStreamCaptureModeThreadLocal)))
        return nullptr;
    pass(model, step);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t ready = nullptr;
    if (!note(device, cudaStreamEndCapture(device->stream, &graph)))
        return nullptr;
    if (device->error == cudaSuccess)
        note(device, cudaGraphInstantiateWithFlags(&ready, graph, 0));
    cudaGraphDestroy(graph);
    return ready;
}

/* Recording costs several steps' time, so a shape is recorded only when it comes again. */
cudaGraphExec_t graph_for(lks_device *device, const lks_step *step, lks_pass pass, void *model) {
    if (step->path.no_graphs || step->n_rows > graph_max_rows)
        return nullptr;
    graph_entry *oldest = device->graphs;
    for (graph_entry &entry : device->graphs) {
        if (entry.pass == pass && entry.model == model && entry.n_rows == step->n_rows &&
            entry.n_outputs == step->n_outputs && entry.plain == step->path.plain) {
            entry.last_use = ++device->clock;
            if (!entry.graph)
                entry.graph = record(device, step, pass, model);
            return entry.graph;
        }
        if (entry.last_use < oldest->last_use)
            oldest = &entry;
    }
    forget(oldest);
    *oldest = {pass, model, step->n_rows, step->n_outputs, step->path.plain, ++device->clock, nullptr};
    return nullptr;
}

} // namespace

void forget_graphs(lks_device *device) {
    for (graph_entry &entry : device->graphs)
        forget(&entry);
}

bool run(lks_device *device, const lks_step *step, lks_pass pass, void *model, lks_sample *samples,
         lks_fault *fault) {
    if (!upload_plan(device, step, fault))
        return false;
    device->plain = step->path.plain;
    if (cudaGraphExec_t graph = graph_for(device, step, pass, model))
        note(device, cudaGraphLaunch(graph, device->stream));
    else if (device->error == cudaSuccess)
        pass(model, step);
    note(device, cudaStreamSynchronize(device->stream));
    if (!report(device, "running a step", fault))
        return false;
    if (samples && step->n_outputs > 0)
        memcpy(samples, device->samples, step->n_outputs * sizeof *samples);
    return true;
}

} // namespace lks
