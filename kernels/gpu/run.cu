/* kernels/gpu/run.cu: runs a step, through a graph when one of its shape has been recorded. */
#include "kernels/gpu/ops.cuh"

namespace lks {
namespace {

void forget(graph_entry *entry) {
    if (entry->graph)
        (void)GPU(GraphExecDestroy)(entry->graph);
    *entry = {};
}

GPU(GraphExec_t) record(lks_device *device, const lks_step *step, lks_pass pass, void *model) {
    /* Thread-local mode lets the threads that copy and pin pages carry on meanwhile. */
    if (!note(device, GPU(StreamBeginCapture)(device->stream, GPU(StreamCaptureModeThreadLocal))))
        return nullptr;
    pass(model, step);
    GPU(Graph_t) graph = nullptr;
    GPU(GraphExec_t) ready = nullptr;
    if (!note(device, GPU(StreamEndCapture)(device->stream, &graph)))
        return nullptr;
    if (device->error == gpu_success)
        note(device, GPU(GraphInstantiateWithFlags)(&ready, graph, 0));
    (void)GPU(GraphDestroy)(graph);
    return ready;
}

/* Recording costs several steps' time, so a shape is recorded only when it comes again. */
GPU(GraphExec_t) graph_for(lks_device *device, const lks_step *step, lks_pass pass, void *model) {
    if (step->path.no_graphs || step->n_rows > graph_max_rows)
        return nullptr;
    const pass_kind kind = {pass, model, step->is_draft, step->is_block};
    graph_entry *oldest = device->graphs, *oldest_of_kind = nullptr;
    uint32_t n_of_kind = 0;
    for (graph_entry &entry : device->graphs) {
        if (entry.last_use < oldest->last_use)
            oldest = &entry;
        if (!(entry.kind == kind))
            continue;
        if (entry.n_rows == step->n_rows && entry.n_outputs == step->n_outputs &&
            entry.item_pairs == device->plan.item_pairs && entry.merges_parts == device->plan.merges_parts &&
            entry.plain == step->path.plain) {
            entry.last_use = ++device->clock;
            if (!entry.graph)
                entry.graph = record(device, step, pass, model);
            return entry.graph;
        }
        if (n_of_kind++ == 0 || entry.last_use < oldest_of_kind->last_use)
            oldest_of_kind = &entry;
    }
    graph_entry *replaced = n_of_kind < graphs_per_pass ? oldest : oldest_of_kind;
    forget(replaced);
    *replaced = {kind,
                 step->n_rows,
                 step->n_outputs,
                 device->plan.item_pairs,
                 device->plan.merges_parts,
                 step->path.plain,
                 ++device->clock,
                 nullptr};
    return nullptr;
}

/* Copies of pages have a stream of their own, which must not overtake the pass. */
void leave_running(lks_device *device) {
    note(device, GPU(EventRecord)(device->finished, device->stream));
    if (device->lane.stream)
        note(device, GPU(StreamWaitEvent)(device->lane.stream, device->finished, 0));
}

/* Only the host's copy of the plan has to wait: the stream orders the rest. */
bool await_last_plan(lks_device *device, lks_fault *fault) {
    return !device->is_finishing ||
           check(GPU(EventSynchronize)(device->plan_copied), "finishing a step", fault);
}

} // namespace

void forget_graphs(lks_device *device) {
    for (graph_entry &entry : device->graphs)
        forget(&entry);
}

bool run(lks_device *device, const lks_step *step, lks_pass pass, void *model, lks_sample *samples,
         lks_fault *fault) {
    if (step->is_draft && device->limits.draft.vocab == 0)
        return lks_fault_set(fault, LKS_STATUS_FAULT,
                             "a step is a drafter's, but no room was reserved for one");
    device->is_draft = step->is_draft;
    device->shape = lks_shape_of(&device->limits, step->is_draft);
    if (!await_last_plan(device, fault) || !upload_plan(device, step, fault))
        return false;
    /* Others may read the arena as soon as this returns. */
    device->is_finishing = step->may_finish_late && step->n_outputs == 0 && !device->is_unified;
    if (device->is_finishing)
        note(device, GPU(EventRecord)(device->plan_copied, device->stream));
    device->plain = step->path.plain;
    if (GPU(GraphExec_t) graph = graph_for(device, step, pass, model))
        note(device, GPU(GraphLaunch)(graph, device->stream));
    else if (device->error == gpu_success)
        pass(model, step);
    if (device->is_finishing)
        leave_running(device);
    else
        note(device, GPU(StreamSynchronize)(device->stream));
    if (!report(device, "running a step", fault))
        return false;
    if (samples && step->n_outputs > 0)
        memcpy(samples, device->samples, step->n_outputs * sizeof *samples);
    return true;
}

} // namespace lks
