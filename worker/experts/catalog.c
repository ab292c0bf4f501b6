#include "worker/experts/catalog.h"

#include <stdlib.h>

#include "worker/model/chunk.h"

static bool fail_for_memory(const lks_weights *weights, lks_error *err) {
    return lks_fail(err, LKS_ENOMEM, "no memory to list the experts of %s", weights->source->path.text);
}

static bool copy_table(lks_streamed_layer *layer, lks_weights *weights, lks_error *err) {
    for (const lks_weight *item = weights->items; item < weights->items + weights->count; item++) {
        if (item->n_choices == 0 || item->owner != layer->banks->owner)
            continue;
        layer->table = calloc(lks_weight_rows(item), sizeof *layer->table);
        return layer->table ? lks_read_vector(weights, item, layer->table, err)
                            : fail_for_memory(weights, err);
    }
    return true;
}

static uint64_t stored_bytes(const lks_weight_part *part) {
    uint64_t bytes = part->tensor->bytes + (part->scales ? part->scales->bytes : 0);
    return bytes * part->rows / lks_tensor_rows(part->tensor);
}

/* A layer's banks are asked for one after another. */
static void add_layer(lks_catalog *catalog, const lks_weight *banks) {
    uint32_t index = catalog->census.n_layers++;
    lks_streamed_layer *layer = &catalog->layers[index];
    const lks_experts *asked = &banks->mixture->experts;
    layer->form = (lks_loose_experts){.hidden = banks->cols,
                                      .ffn = banks->parts->rows,
                                      .limit = asked->limit,
                                      .accumulate = asked->accumulate};
    for (size_t i = 0; i < LKS_EXPERT_MATRICES; i++) {
        layer->banks[i] = banks[i];
        layer->form.types[i] = banks[i].type;
        layer->form.offsets[i] = catalog->expert_bytes[index];
        catalog->expert_bytes[index] += lks_loose_matrix_bytes(&banks[i]);
        layer->stored_bytes += stored_bytes(banks[i].parts);
    }
    catalog->census.n_experts = banks->n_parts;
    catalog->census.n_chosen = (uint32_t)(banks->rows_per_token / banks->parts->rows);
}

bool lks_catalog_take(lks_catalog *catalog, lks_weights *weights, lks_error *err) {
    size_t most_layers = weights->count / LKS_EXPERT_MATRICES + 1, n_left = 0;
    catalog->source = weights->source;
    catalog->layers = calloc(most_layers, sizeof *catalog->layers);
    catalog->census.expert_bytes = catalog->expert_bytes = calloc(most_layers, sizeof *catalog->expert_bytes);
    if (!catalog->layers || !catalog->expert_bytes)
        return fail_for_memory(weights, err);
    for (size_t i = 0; i < weights->count; i++) {
        if (weights->items[i].bank) {
            add_layer(catalog, &weights->items[i]);
            i += LKS_EXPERT_MATRICES - 1;
        } else {
            weights->items[n_left++] = weights->items[i];
        }
    }
    weights->count = n_left;
    for (uint32_t i = 0; i < catalog->census.n_layers; i++)
        if (!copy_table(&catalog->layers[i], weights, err))
            return false;
    return true;
}

void lks_catalog_free(lks_catalog *catalog) {
    for (uint32_t i = 0; i < catalog->census.n_layers; i++) {
        for (size_t bank = 0; bank < LKS_EXPERT_MATRICES; bank++)
            free(catalog->layers[i].banks[bank].parts);
        free(catalog->layers[i].table);
    }
    free(catalog->layers);
    free(catalog->expert_bytes);
    *catalog = (lks_catalog){0};
}
