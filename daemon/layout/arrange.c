#include "daemon/layout/arrange.h"

#include "daemon/layout/arithmetic.h"
#include "daemon/layout/budget.h"
#include "daemon/layout/drafter.h"
#include "daemon/layout/experts.h"
#include "daemon/layout/lanes.h"
#include "daemon/layout/split.h"

bool lks_arrange_check_flags(const lks_worker_list *workers, lks_error *err) {
    /* Only a model that ends with the last layer named can fit these flags. */
    uint32_t n_layers = 1;
    for (const lks_worker_option *flag = workers->items; flag < workers->items + workers->count; flag++)
        if (flag->layers == LKS_LAYERS_GIVEN && flag->last_layer >= n_layers)
            n_layers = flag->last_layer + 1;
    lks_layout layout;
    return lks_split_check_flags(workers, err) && lks_assign_layers(workers, n_layers, &layout, err) &&
           lks_form_lanes(workers, n_layers, &layout, err);
}

static bool is_whole(const lks_model_message *model, bool has_drafter) {
    if (!(model->page_bytes || model->checkpoint_bytes) || !model->vocab || !model->context ||
        !model->chunk || LKS_N_ITEMS(model->layers, lks_layer_size) != model->n_layers ||
        has_drafter != (model->drafter.page_bytes || model->drafter.checkpoint_bytes))
        return false;
    lks_range_size all = lks_size_of_range(model, 0, model->n_layers, has_drafter);
    return all.page_bytes == model->page_bytes &&
           lks_padded_checkpoint(all.checkpoint_bytes) == model->checkpoint_bytes;
}

static bool check_models(const lks_demand *demand, lks_error *err) {
    const lks_model_message *first = demand->models[0];
    bool has_drafter = lks_drafter_path(demand->options);
    for (uint32_t i = 0; i < demand->workers->count; i++) {
        const lks_model_message *model = demand->models[i];
        if (!is_whole(model, has_drafter))
            return lks_fail(err, LKS_EFORMAT, "%s: %s describes an empty model", demand->options->model,
                            lks_name_worker(demand->workers, i).text);
        if (!lks_same_digest(model->stamp, first->stamp) || model->n_layers != first->n_layers ||
            model->page_bytes != first->page_bytes || model->checkpoint_bytes != first->checkpoint_bytes ||
            model->handoff_row_bytes != first->handoff_row_bytes)
            return lks_fail(
                err, LKS_EFORMAT, "%s%s changed while it was opened: %s and %s found different files",
                demand->options->model, has_drafter ? " or its drafter" : "",
                lks_name_worker(demand->workers, 0).text, lks_name_worker(demand->workers, i).text);
    }
    return true;
}

bool lks_arrange(const lks_demand *demand, lks_layout *layout, lks_error *err) {
    uint32_t n_layers = demand->models[0]->n_layers;
    return check_models(demand, err) && lks_assign_layers(demand->workers, n_layers, layout, err) &&
           lks_split_by_memory(demand, layout, err) &&
           lks_form_lanes(demand->workers, n_layers, layout, err) && lks_place_drafter(demand, layout, err) &&
           lks_arithmetic_check(demand, err) && lks_place_experts(demand, layout, err) &&
           lks_budget(demand, layout, err);
}
