/* Says what the user could not tell from the flags. */
#include <stdio.h>
#include <string.h>

#include "daemon/layout/budget.h"
#include "daemon/workers/internal.h"

static const char *why_idle(const lks_options *options) {
    if (lks_drafter_path(options))
        return "every lane has its drafter on another worker";
    bool is_off = options->draft && strcmp(options->draft, "off") == 0;
    return is_off ? "--draft is off" : "the ngram drafter needs no worker; see --draft";
}

void lks_explain_layout(const lks_supervisor *group) {
    bool has_mirror = false;
    for (uint32_t i = 0; i < group->flags.count; i++) {
        const lks_layout_worker *place = &group->layout.workers[i];
        const char *name = group->workers[i].name.text;
        has_mirror |= place->device_slots > 0;
        if (place->has_drafter)
            lks_log(LKS_LOG_DEBUG, "%s runs the drafter %s", name, group->workers[i].model.drafter.name);
        if (!place->segments)
            lks_log(LKS_LOG_INFO, "%s idles: it only drafts, and %s", name, why_idle(group->demand.options));
        else if (group->flags.items[i].layers == LKS_LAYERS_AUTO)
            lks_log(LKS_LOG_INFO, "%s holds layers %u-%u", name, place->first_layer,
                    place->first_layer + place->n_layers - 1);
    }
    if (group->portable && !group->demand.options->math)
        lks_log(LKS_LOG_INFO, "unlike devices share layers, so those layers have portable math");
    if (group->layout.parallel < lks_most_parallel(group->demand.options))
        lks_log(LKS_LOG_INFO, "memory is short, so --parallel is %u, not %u", group->layout.parallel,
                lks_most_parallel(group->demand.options));
    if (group->demand.options->kv_device_size && !has_mirror)
        lks_log(LKS_LOG_WARN, "--kv-device-size has no effect on %s, whose cache is set by --kv-size",
                group->workers[group->first_holder].view.device);
}

static void explain_streaming(const lks_supervisor *group, const lks_worker *worker) {
    const lks_layout_worker *place = &group->layout.workers[worker->index];
    const lks_expert_setup *setup = &worker->view.experts;
    bool was_asked = group->demand.options->expert_cache > 0;
    char ram[96] = "";
    if (place->expert_ram)
        snprintf(ram, sizeof ram, " and %u in host memory (%s)", setup->ram_slots,
                 lks_size_as_text(place->expert_ram).text);
    lks_log(was_asked ? LKS_LOG_INFO : LKS_LOG_WARN,
            "%s%s streams its %u experts from the model's files, and caches %u on %s (%s)%s",
            was_asked ? "" : "the model does not fit, so ", worker->name.text,
            lks_count_experts(&worker->model, place), setup->cache_slots, worker->view.device,
            lks_size_as_text(place->expert_cache).text, ram);
    if (place->expert_ram && !setup->is_pinned)
        lks_log(LKS_LOG_WARN, "%s cannot pin its experts in host memory, so they reach the GPU more slowly",
                worker->name.text);
}

void lks_explain_experts(const lks_supervisor *group) {
    const lks_options *options = group->demand.options;
    bool has_ram = false;
    for (uint32_t i = 0; i < group->flags.count; i++) {
        has_ram |= group->layout.workers[i].expert_ram > 0;
        if (group->layout.workers[i].expert_cache)
            explain_streaming(group, &group->workers[i]);
    }
    if (group->workers[0].model.n_experts == 0 && (options->expert_cache || options->expert_ram))
        lks_log(LKS_LOG_WARN, "%s has no effect on a model without experts",
                options->expert_cache ? "--expert-cache" : "--expert-ram");
    else if (options->expert_ram && !has_ram)
        lks_log(LKS_LOG_WARN, "--expert-ram has no effect, because no GPU with memory of its own streams "
                              "experts; see --expert-cache");
}
