#include "worker/draft/dflash_config.h"

#include <string.h>
#include <strings.h>

#include "worker/draft/taps.h"
#include "worker/draft/vocabulary.h"

typedef struct {
    const char *architecture;
    lks_format format;
    const char *group; /* the nested object that holds the next two keys, or NULL */
    const char *mask_key, *taps_key, *block_key;
    uint32_t first_layer; /* what the file calls the output of layer 0 */
    const char *fc_name, *norm_name;
    lks_markov_names markov; /* zero if the form has no such head */
    bool is_deepspec;
} form;

static const form forms[] = {
    {.architecture = "DFlashDraftModel",
     .format = LKS_FORMAT_HUGGING_FACE,
     .group = "dflash_config",
     .mask_key = "mask_token_id",
     .taps_key = "target_layer_ids",
     .block_key = "block_size",
     .fc_name = "fc.weight",
     .norm_name = "hidden_norm.weight"},
    {.architecture = "Qwen3DSparkModel",
     .format = LKS_FORMAT_HUGGING_FACE,
     .mask_key = "mask_token_id",
     .taps_key = "target_layer_ids",
     .block_key = "block_size",
     .fc_name = "fc.weight",
     .norm_name = "hidden_norm.weight",
     .markov = {"markov_head.markov_w1.weight", "markov_head.markov_w2.weight", "confidence_head.proj"},
     .is_deepspec = true},
    {.architecture = "dflash",
     .format = LKS_FORMAT_GGUF,
     .mask_key = "tokenizer.ggml.mask_token_id",
     .taps_key = "dflash.target_layers",
     .block_key = "dflash.block_size",
     .first_layer = 1,
     .fc_name = "fc.weight",
     .norm_name = "enc.output_norm.weight",
     .markov = {"markov_w1.weight", "markov_w2.weight", "conf_proj"}},
    {.architecture = "qwen35-dflash-draft",
     .format = LKS_FORMAT_GGUF,
     .mask_key = "qwen35-dflash-draft.dflash.mask_token_id",
     .taps_key = "qwen35-dflash-draft.dflash.target_layer_ids",
     .block_key = "qwen35-dflash-draft.dflash.block_size",
     .fc_name = "dflash.fc.weight",
     .norm_name = "dflash.hidden_norm.weight"},
};

static const form *find_form(const lks_source *source, const char *architecture) {
    for (size_t i = 0; architecture && i < LKS_COUNT(forms); i++)
        if (forms[i].format == source->format && strcmp(forms[i].architecture, architecture) == 0)
            return &forms[i];
    return NULL;
}

/* llama.cpp gives DSpark the architecture of DFlash, so there only the tensors tell them apart. */
static void read_variant(const lks_source *source, const lks_settings *settings, const form *keys,
                         lks_dflash_config *config) {
    bool is_gguf = source->format == LKS_FORMAT_GGUF;
    const char *shift = is_gguf ? "dflash.sample_from_anchor" : "sample_from_anchor";
    const char *causal = is_gguf ? "dflash.attention.causal" : "is_causal";
    const char *head_type = lks_setting_text(settings, "markov_head_type", "vanilla");
    bool has_head = keys->is_deepspec
                        ? lks_setting_count(settings, "markov_rank", LKS_REQUIRED, 0, UINT32_MAX) > 0
                        : keys->markov.table && lks_source_find(source, keys->markov.table);
    config->markov = has_head ? &keys->markov : NULL;
    config->predicts_next = lks_setting_flag(settings, shift, has_head || keys->is_deepspec);
    config->has_table_copies = keys->is_deepspec;
    if (has_head && strcasecmp(head_type, "vanilla") != 0)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                            "markov_head_type \"%.40s\" is not supported (vanilla is)", head_type);
    if (has_head && !config->predicts_next)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                            "a DSpark drafter whose anchor gives no draft (%s is false) is not supported",
                            shift);
    if (lks_setting_flag(settings, causal, false))
        lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                            "a drafter with a causal mask in its block (%s) is not supported", causal);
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
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "%s: a drafter of architecture \"%.60s\" is not supported (DFlash, DSpark, MTP and "
                        "small models are)",
                        settings.path, architecture ? architecture : "");
    read_variant(source, &settings, keys, config);
    if (!lks_settings_check(&settings, err) ||
        !lks_llama_read_headless_config(source, keys->architecture, layers, err))
        return false;
    check_target(&settings, layers, info);
    if (!lks_settings_check(&settings, err) || !lks_check_same_vocabulary(target, source, layers->vocab, err))
        return false;
    lks_settings group = keys->group ? lks_setting_group(&settings, keys->group) : settings;
    const lks_settings *with_block = lks_setting(&group, keys->block_key) ? &group : &settings;
    config->block_size = lks_setting_count(with_block, keys->block_key, LKS_REQUIRED,
                                           config->predicts_next ? 1 : 2, LKS_MAX_BLOCK_SIZE);
    config->mask_token = lks_setting_count(&group, keys->mask_key, LKS_REQUIRED, 0, info->vocab - 1);
    config->fc_name = keys->fc_name;
    config->norm_name = keys->norm_name;
    lks_read_taps(source, &group, (lks_tap_list){keys->taps_key, keys->first_layer, layers->n_layers}, info,
                  &config->taps);
    return lks_settings_check(&settings, err);
}
