#include "daemon/layout/demand.h"

lks_range_size lks_size_of_range(const lks_model_message *model, uint32_t first_layer, uint32_t n_layers,
                                 bool has_drafter) {
    lks_range_size size = {0};
    if (has_drafter)
        size =
            (lks_range_size){model->drafter.weight_bytes, model->drafter.page_bytes,
                             model->drafter.seat_bytes, .checkpoint_bytes = model->drafter.checkpoint_bytes};
    const lks_layer_size *layers = LKS_ITEMS(model->layers, lks_layer_size);
    for (uint32_t i = first_layer; i < first_layer + n_layers; i++) {
        size.weight_bytes += layers[i].weight_bytes;
        size.bank_bytes += layers[i].bank_bytes;
        size.page_bytes += layers[i].page_bytes;
        size.seat_bytes += layers[i].seat_bytes;
        size.checkpoint_bytes += layers[i].checkpoint_bytes;
    }
    bool borrows = has_drafter && model->drafter.borrows_tables;
    bool has_embedding = borrows || (n_layers && first_layer == 0);
    bool has_head = borrows || (n_layers && first_layer + n_layers == model->n_layers);
    if (has_embedding)
        size.weight_bytes += model->first_bytes;
    if (has_head)
        size.weight_bytes += model->last_bytes;
    if (has_embedding && has_head)
        size.weight_bytes -= model->tied_bytes;
    return size;
}

lks_range_size lks_size_of_worker(const lks_model_message *model, const lks_layout_worker *worker) {
    lks_range_size size =
        lks_size_of_range(model, worker->first_layer, worker->n_layers, worker->has_drafter);
    if (worker->expert_cache)
        size.weight_bytes += worker->expert_cache - size.bank_bytes;
    return size;
}

uint32_t lks_count_experts(const lks_model_message *model, const lks_layout_worker *worker) {
    uint32_t count = 0;
    for (uint32_t i = worker->first_layer; i < worker->first_layer + worker->n_layers; i++)
        count += LKS_ITEMS(model->layers, lks_layer_size)[i].expert_bytes ? model->n_experts : 0;
    return count;
}

bool lks_share_memory(const lks_demand *demand, uint32_t a, uint32_t b) {
    const lks_worker_option *workers = demand->workers->items;
    if (!demand->devices[a]->own_memory || !demand->devices[b]->own_memory)
        return demand->devices[a]->own_memory == demand->devices[b]->own_memory;
    return lks_same_device(&workers[a], &workers[b]);
}

uint64_t lks_card_free_bytes(const lks_demand *demand, uint32_t worker) {
    uint64_t least = UINT64_MAX;
    for (uint32_t i = 0; i < demand->workers->count; i++)
        if (lks_share_memory(demand, worker, i) && demand->devices[i]->free_bytes < least)
            least = demand->devices[i]->free_bytes;
    return least;
}

bool lks_is_unified(const lks_demand *demand, uint32_t worker) {
    return lks_is_gpu(&demand->workers->items[worker]) && !demand->devices[worker]->own_memory;
}

uint64_t lks_reach(const lks_demand *demand, uint32_t worker) {
    uint64_t reported = demand->devices[worker]->free_bytes;
    return lks_is_unified(demand, worker) && reported ? reported : UINT64_MAX;
}

lks_worker_name lks_name_worker(const lks_worker_list *workers, uint32_t worker) {
    const lks_worker_option *option = &workers->items[worker];
    lks_worker_name name;
    if (workers->count == 1)
        snprintf(name.text, sizeof name.text, "the %s worker", lks_device_as_text(option).text);
    else
        snprintf(name.text, sizeof name.text, "worker %u (%s)", worker, lks_worker_as_text(option).text);
    return name;
}
