#include "worker/draft/taps.h"

#include <math.h>

#include "worker/format/gguf_value.h"

/* Appends doubles. NaN stands for what is no number. */
static void read_layer_ids(const lks_source *source, const lks_settings *settings, const char *key,
                           lks_buffer *ids) {
    const json_t *list = lks_setting(settings, key);
    if (source->format == LKS_FORMAT_GGUF) {
        if (settings->problem->code == LKS_OK)
            lks_gguf_doubles(source, key, ids, settings->problem);
        return;
    }
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        lks_buffer_append(ids, &(double){json_is_number(item) ? json_number_value(item) : NAN},
                          sizeof(double));
    }
}

/* Spread from layer 1 to the third before the end. Halves round to even, as in Python. */
static double default_layer_id(uint32_t index, uint32_t n_own, uint32_t n_target) {
    return n_own == 1 ? floor(n_target / 2.0) : nearbyint(1 + index * (n_target - 4.0) / (n_own - 1));
}

void lks_read_taps(const lks_source *source, const lks_settings *settings, lks_tap_list list,
                   const lks_model_info *target, lks_taps *taps) {
    lks_buffer ids = {0};
    read_layer_ids(source, settings, list.key, &ids);
    bool is_stated = lks_setting(settings, list.key);
    uint32_t count = is_stated ? LKS_N_ITEMS(ids, double) : list.n_default;
    if (ids.failed)
        lks_settings_refuse(settings, LKS_ENOMEM, "no memory for %s", list.key);
    if (count == 0 || count > LKS_MAX_TAPS)
        lks_settings_refuse(settings, LKS_EFORMAT, "%s must list 1 to %u layers", list.key, LKS_MAX_TAPS);
    for (uint32_t i = 0; i < count && settings->problem->code == LKS_OK; i++) {
        double id = is_stated ? LKS_ITEMS(ids, double)[i] - list.first_layer
                              : default_layer_id(i, list.n_default, target->n_layers);
        if (id >= 0 && id < target->n_layers && id == floor(id))
            taps->layers[taps->count++] = (uint32_t)id;
        else
            lks_settings_refuse(
                settings, LKS_EINVAL, "%s%s asks for the output of layer %g, but %s has layers 0 to %u",
                is_stated ? "" : "the default of ", list.key, id, target->name, target->n_layers - 1);
    }
    lks_buffer_free(&ids);
}
