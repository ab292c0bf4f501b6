#include "worker/draft/dflash_config.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "proto/codec.h"
#include "worker/draft/vocabulary.h"
#include "worker/format/gguf_value.h"

#define MAX_BLOCK_SIZE 4096

typedef struct {
    const char *architecture;
    lks_format format;
    const char *group; /* the nested object that holds the next two keys, or NULL */
    const char *mask_key, *taps_key, *block_key;
    uint32_t first_layer; /* what the file calls the output of layer 0 */
    const char *fc_name, *norm_name;
} form;

static const form forms[] = {
    {"DFlashDraftModel", LKS_FORMAT_HUGGING_FACE, "dflash_config", "mask_token_id", "target_layer_ids",
     "block_size", 0, "fc.weight", "hidden_norm.weight"},
    {"dflash", LKS_FORMAT_GGUF, NULL, "tokenizer.ggml.mask_token_id", "dflash.target_layers",
     "dflash.block_size", 1, "fc.weight", "enc.output_norm.weight"},
    {"qwen35-dflash-draft", LKS_FORMAT_GGUF, NULL, "qwen35-dflash-draft.dflash.mask_token_id",
     "qwen35-dflash-draft.dflash.target_layer_ids", "qwen35-dflash-draft.dflash.block_size", 0,
     "dflash.fc.weight", "dflash.hidden_norm.weight"},
};

static const form *find_form(const lks_source *source, const char *architecture) {
    for (size_t i = 0; architecture && i < LKS_COUNT(forms); i++)
        if (forms[i].format == source->format && strcmp(forms[i].architecture, architecture) == 0)
            return &forms[i];
    return NULL;
}

/* llama.cpp gives DSpark the same architecture. A drafter whose rows are shifted would load, and be wrong. */
static void refuse_variants(const lks_source *source, const lks_settings *settings) {
    bool is_gguf = source->format == LKS_FORMAT_GGUF;
    const char *shift = is_gguf ? "dflash.sample_from_anchor" : "sample_from_anchor";
    const char *causal = is_gguf ? "dflash.attention.causal" : "is_causal";
    for (size_t i = 0; i < source->n_tensors; i++)
        if (strstr(source->tensors[i].name, "markov"))
            lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                                "a DSpark drafter (it has tensor %.60s) is not supported",
                                source->tensors[i].name);
    if (lks_setting_flag(settings, shift, false))
        lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                            "a drafter whose rows predict the next position (%s) is not supported", shift);
    if (lks_setting_flag(settings, causal, false))
        lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                            "a drafter with a causal mask in its block (%s) is not supported", causal);
}

/* The files do not say which rows of a block such a layer sees, and implementations differ. */
static void refuse_windows(const lks_settings *settings, const lks_llama_config *layers) {
    for (uint32_t i = 0; i < layers->n_layers; i++)
        if (layers->windows[i] > 0)
            lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                                "layer %u has a sliding window of %u, but a drafter needs full attention", i,
                                layers->windows[i]);
}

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

static void read_taps(const lks_source *source, const lks_settings *settings, const form *keys,
                      uint32_t n_own, const lks_model_info *target, lks_taps *taps) {
    lks_buffer ids = {0};
    read_layer_ids(source, settings, keys->taps_key, &ids);
    bool is_stated = lks_setting(settings, keys->taps_key);
    uint32_t count = is_stated ? LKS_N_ITEMS(ids, double) : n_own;
    if (ids.failed)
        lks_settings_refuse(settings, LKS_ENOMEM, "no memory for %s", keys->taps_key);
    if (count == 0 || count > LKS_MAX_TAPS)
        lks_settings_refuse(settings, LKS_EFORMAT, "%s must list 1 to %u layers", keys->taps_key,
                            LKS_MAX_TAPS);
    for (uint32_t i = 0; i < count && settings->problem->code == LKS_OK; i++) {
        double id = is_stated ? LKS_ITEMS(ids, double)[i] - keys->first_layer
                              : default_layer_id(i, n_own, target->n_layers);
        if (id >= 0 && id < target->n_layers && id == floor(id))
            taps->layers[taps->count++] = (uint32_t)id;
        else
            lks_settings_refuse(
                settings, LKS_EINVAL, "%s%s asks for the output of layer %g, but %s has layers 0 to %u",
                is_stated ? "" : "the default of ", keys->taps_key, id, target->name, target->n_layers - 1);
    }
    lks_buffer_free(&ids);
}

/* lucebox's n_target_layers counts the taps, so only a folder states the target's depth. */
static void check_target(const lks_settings *settings, const lks_llama_config *layers,
                         const lks_model_info *target) {
    uint32_t depth = lks_setting_count(settings, "num_target_layers", target->n_layers, 1, UINT32_MAX);
    if (layers->hidden != target->hidden)
        lks_settings_refuse(settings, LKS_EINVAL,
                            "it is for a target with a hidden size of %u, but %s has %u", layers->hidden,
                            target->name, target->hidden);
    if (depth != target->n_layers)
        lks_settings_refuse(settings, LKS_EINVAL, "it is for a target of %u layers, but %s has %u", depth,
                            target->name, target->n_layers);
}

bool lks_dflash_read_config(const lks_source *source, const lks_model *target, lks_dflash_config *config,
                            lks_llama_config *layers, lks_error *err) {
    const lks_model_info *info = lks_model_describe(target);
    const char *architecture = lks_source_drafter_architecture(source);
    const form *keys = find_form(source, architecture);
    lks_error problem;
    lks_settings settings = lks_source_settings(source, &problem);
    if (!keys)
        return lks_fail(
            err, LKS_EUNSUPPORTED,
            "%s: a drafter of architecture \"%.60s\" is not supported (DFlash and small models are)",
            settings.path, architecture ? architecture : "");
    refuse_variants(source, &settings);
    if (!lks_settings_check(&settings, err) ||
        !lks_llama_read_headless_config(source, keys->architecture, layers, err))
        return false;
    refuse_windows(&settings, layers);
    check_target(&settings, layers, info);
    if (!lks_settings_check(&settings, err) || !lks_check_same_vocabulary(target, source, layers->vocab, err))
        return false;
    lks_settings group = keys->group ? lks_setting_group(&settings, keys->group) : settings;
    const lks_settings *with_block = lks_setting(&group, keys->block_key) ? &group : &settings;
    config->block_size = lks_setting_count(with_block, keys->block_key, LKS_REQUIRED, 2, MAX_BLOCK_SIZE);
    config->mask_token = lks_setting_count(&group, keys->mask_key, LKS_REQUIRED, 0, info->vocab - 1);
    config->fc_name = keys->fc_name;
    config->norm_name = keys->norm_name;
    read_taps(source, &group, keys, layers->n_layers, info, &config->taps);
    return lks_settings_check(&settings, err);
}
