/* The settings that have an entry for each layer. */
#include <stdio.h>
#include <string.h>

#include "worker/format/gguf_value.h"
#include "worker/model/llama/config.h"

bool lks_llama_read_layer_types(const lks_settings *settings, uint32_t n_layers, const char *marked_type,
                                bool *is_marked) {
    const json_t *types = lks_setting(settings, "layer_types");
    if (types && json_array_size(types) != n_layers)
        lks_settings_refuse(settings, LKS_EFORMAT, "layer_types has %zu entries for %u layers",
                            json_array_size(types), n_layers);
    for (uint32_t i = 0; types && i < n_layers; i++) {
        const char *type = json_string_value(json_array_get(types, i));
        is_marked[i] = type && strcmp(type, marked_type) == 0;
        if (!is_marked[i] && (!type || strcmp(type, "full_attention") != 0))
            lks_settings_refuse(settings, LKS_EUNSUPPORTED, "layer type \"%.40s\" is not supported",
                                type ? type : "");
    }
    return types != NULL;
}

void lks_llama_read_layer_flags(const lks_source *source, const lks_settings *settings,
                                const lks_llama_config *config, const char *name, bool may_be_longer,
                                bool *flags) {
    lks_buffer list = {0};
    char key[64];
    snprintf(key, sizeof key, "%s.%s", config->architecture, name);
    if (settings->problem->code == LKS_OK && lks_gguf_doubles(source, key, &list, settings->problem)) {
        size_t count = list.size / sizeof(double);
        if (count != 0 && (may_be_longer ? count < config->n_layers : count != config->n_layers))
            lks_settings_refuse(settings, LKS_EFORMAT, "%s has %zu entries for %u layers", key, count,
                                config->n_layers);
        for (uint32_t i = 0; i < config->n_layers && i < count; i++)
            flags[i] = ((const double *)list.data)[i] != 0;
    }
    lks_buffer_free(&list);
}
