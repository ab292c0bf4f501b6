#include "worker/model/experts.h"

#include <stdio.h>

#include "worker/experts/store.h"

#define BANK_COL_STEP 32

/* Names are `module` and then a bank's. An expert's number stands between them unless it is stacked. */
typedef struct {
    lks_format format;
    const char *module, *banks[LKS_EXPERT_MATRICES];
    bool is_stacked;
    bool is_fused; /* each expert's gate and up are the halves of one matrix */
} layout;

/* The first of a format is the one that a file without experts is said to lack. */
static const layout layouts[] = {
    {LKS_FORMAT_GGUF, "ffn_", {"gate_exps.weight", "up_exps.weight", "down_exps.weight"}, true, false},
    {LKS_FORMAT_GGUF, "ffn_", {"gate_up_exps.weight", "gate_up_exps.weight", "down_exps.weight"}, true, true},
    {LKS_FORMAT_HUGGING_FACE,
     "mlp.experts.",
     {".gate_proj.weight", ".up_proj.weight", ".down_proj.weight"},
     false,
     false},
    {LKS_FORMAT_HUGGING_FACE, "mlp.experts.", {"gate_up_proj", "gate_up_proj", "down_proj"}, true, true},
    {LKS_FORMAT_HUGGING_FACE, "ffn.experts.", {".w1.weight", ".w3.weight", ".w2.weight"}, false, false},
};

void lks_check_experts(const lks_settings *settings, const lks_expert_limits *shape) {
    if (shape->n_chosen > shape->n_experts)
        lks_settings_refuse(settings, LKS_EFORMAT, "each token is to use %u experts, but there are only %u",
                            shape->n_chosen, shape->n_experts);
    if (shape->n_experts > LKS_MAX_EXPERTS || shape->n_chosen > LKS_MAX_CHOSEN_EXPERTS)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                            "each token uses %u of %u experts, and the most supported is %u of %u",
                            shape->n_chosen, shape->n_experts, LKS_MAX_CHOSEN_EXPERTS, LKS_MAX_EXPERTS);
    if (shape->hidden % BANK_COL_STEP != 0 || shape->ffn % BANK_COL_STEP != 0)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                            "the experts' matrices are %u by %u, but both must be multiples of %u",
                            shape->ffn, shape->hidden, BANK_COL_STEP);
}

static bool has_bank(const lks_source *source, const char *prefix, const layout *form, size_t bank) {
    char name[160];
    snprintf(name, sizeof name, "%s%s%s%s", prefix, form->module, form->is_stacked ? "" : "0",
             form->banks[bank]);
    return lks_source_find(source, name) != NULL;
}

static const layout *find_layout(const lks_source *source, const char *prefix) {
    const layout *usual = layouts;
    while (usual->format != source->format)
        usual++;
    for (const layout *form = usual; form < layouts + LKS_COUNT(layouts) && form->format == source->format;
         form++)
        if (has_bank(source, prefix, form, LKS_GATE) || has_bank(source, prefix, form, LKS_UP))
            return form;
    return usual;
}

void lks_request_experts(lks_weights *weights, const char *prefix, const lks_expert_limits *shape,
                         lks_mixture *mixture) {
    lks_experts *experts = &mixture->experts;
    const layout *form = find_layout(weights->source, prefix);
    const lks_bank **slots[LKS_EXPERT_MATRICES] = {&experts->gate, &experts->up, &experts->down};
    for (uint32_t bank = LKS_GATE; bank < LKS_EXPERT_MATRICES; bank++) {
        lks_bank_shape size = {shape->n_experts, shape->n_chosen,
                               bank == LKS_DOWN ? shape->hidden : shape->ffn,
                               bank == LKS_DOWN ? shape->ffn : shape->hidden, mixture};
        lks_share half = form->is_fused && bank != LKS_DOWN ? (lks_share){bank, 2} : (lks_share){0};
        char name[96];
        snprintf(name, sizeof name, "%s%s%s", prefix, form->module,
                 form->is_stacked ? form->banks[bank] : "");
        if (form->is_stacked)
            lks_weights_stacked_bank(weights, name, half, size, slots[bank]);
        else
            lks_weights_listed_bank(weights, name, form->banks[bank], size, slots[bank]);
    }
}

void lks_run_mixture(const lks_backend *backend, lks_device *device, float *y, const lks_router *router,
                     const lks_mixture *mixture) {
    if (mixture->store)
        lks_expert_store_run(mixture->store, mixture->layer_in_store, y, router);
    else
        backend->experts(device, y, router, &mixture->experts);
}
