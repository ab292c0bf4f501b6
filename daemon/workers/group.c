/* The first start, for which the workers wait for each other, and the identity that comes of it. */
#include <string.h>

#include "daemon/layout/arithmetic.h"
#include "daemon/layout/arrange.h"
#include "daemon/layout/budget.h"
#include "daemon/workers/internal.h"
#include "proto/arena.h"

bool lks_group_choose_workers(lks_supervisor *group, lks_error *err) {
    lks_worker_list *flags = &group->flags;
    char program[LKS_PATH_BYTES];
    *flags = group->demand.options->workers;
    if (flags->count == 0)
        flags->items[flags->count++] = lks_search_next(&group->search);
    if (!lks_arrange_check_flags(flags, err) || !lks_choose_portable(&group->demand, &group->portable, err))
        return false;
    for (uint32_t i = 0; i < flags->count; i++) {
        lks_error cause;
        if (!lks_worker_program(flags->items[i].backend, program, &cause))
            return lks_fail(err, LKS_ENODEVICE, "this build has no worker for %s: %s",
                            lks_device_as_text(&flags->items[i]).text, cause.text);
    }
    while (!lks_holds_layers(&flags->items[group->first_holder]))
        group->first_holder++;
    return true;
}

static void fail(lks_supervisor *group, const lks_error *error) {
    group->is_over = true;
    group->events.failed(group->events.context, error);
}

void lks_group_lose_first(lks_supervisor *group, lks_worker *worker, lks_phase reached,
                          const lks_error *cause, lks_ending ending) {
    lks_error error = *cause;
    if (reached == LKS_PHASE_OPENING_DEVICE) {
        if (group->demand.options->workers.count == 0 && lks_is_gpu(&group->flags.items[0])) {
            group->flags.items[0] = lks_search_pass_over(&group->search, cause);
            lks_worker_begin(worker);
            return;
        }
        if (cause->code == LKS_EDEVICE || cause->code == LKS_EIO)
            error.code = LKS_ENODEVICE;
        if (ending == LKS_ENDING_REFUSED && group->flags.count == 1 &&
            (error.code == LKS_ENODEVICE || error.code == LKS_EUNSUPPORTED))
            lks_error_set(&error, error.code, "%s cannot be used: %s", worker->view.device, cause->text);
    }
    /* The usual killer is the kernel, short of memory. */
    if (ending != LKS_ENDING_REFUSED && reached == LKS_PHASE_LOADING) {
        const lks_layout_worker *place = &group->layout.workers[worker->index];
        uint64_t bytes = lks_size_of_worker(&worker->model, place).weight_bytes;
        lks_error_set(&error, cause->code,
                      "%s: %s while loading %s of weights; %s of host memory is available",
                      group->demand.options->model, cause->text, lks_size_as_text(bytes).text,
                      lks_size_as_text(lks_host_memory_read("").available).text);
    }
    fail(group, &error);
}

/* A worker's sizes follow from its arithmetic, so one that must change it has to describe the model anew. */
static bool reopen_as_portable(lks_supervisor *group, lks_worker_set portable) {
    bool reopens = false;
    for (uint32_t i = 0; i < group->flags.count; i++) {
        lks_worker *worker = &group->workers[i];
        if ((portable & ~group->portable) >> i & 1 && strcmp(worker->view.facts.math, "portable") != 0) {
            lks_worker_reopen(worker);
            reopens = true;
        }
    }
    group->portable |= portable;
    return reopens;
}

static void lay_out(lks_supervisor *group) {
    lks_error err;
    lks_worker_set portable;
    if (!lks_choose_portable(&group->demand, &portable, &err)) {
        fail(group, &err);
        return;
    }
    if (reopen_as_portable(group, portable))
        return;
    group->demand.host = lks_host_memory_read("");
    if (!lks_arrange(&group->demand, &group->layout, &err) ||
        !lks_arena_grow(group->arena_fd, group->layout.arena_bytes, &err)) {
        fail(group, &err);
        return;
    }
    lks_explain_layout(group);
    for (uint32_t i = 0; i < group->flags.count; i++)
        lks_worker_load(&group->workers[i], group->workers[i].model.stamp);
    group->events.described(group->events.context);
}

static bool all_are(const lks_supervisor *group, lks_phase phase) {
    for (uint32_t i = 0; i < group->flags.count; i++)
        if (group->workers[i].phase != phase)
            return false;
    return true;
}

/* A CPU worker takes every core, and a GPU's takes one. The daemon needs one more, and its clients another.
 */
bool lks_should_busy_wait(const char *choice, const lks_worker_list *workers, uint32_t cores) {
    if (choice && strcmp(choice, "auto") != 0)
        return strcmp(choice, "on") == 0;
    for (uint32_t i = 0; i < workers->count; i++)
        if (!lks_is_gpu(&workers->items[i]))
            return false;
    return cores >= workers->count + 2;
}

void lks_group_advance(lks_supervisor *group) {
    if (!group->has_started && all_are(group, LKS_PHASE_DESCRIBED))
        lay_out(group);
    if (!group->has_started && all_are(group, LKS_PHASE_SERVING)) {
        group->has_started = true;
        group->busy_waits = lks_should_busy_wait(group->demand.options->busy_wait, &group->flags,
                                                 group->workers[0].view.facts.host_cores);
        lks_explain_experts(group);
        group->events.started(group->events.context);
    }
    const lks_worker *hasher = &group->workers[group->first_holder];
    if (group->has_started && !group->is_over && group->hash_folder && hasher->has_hash &&
        hasher->phase == LKS_PHASE_SERVING) {
        group->hash_folder = NULL;
        group->events.identified(group->events.context,
                                 lks_arithmetic_identity(&group->demand, &group->layout, hasher->hash));
    }
}
