#include "worker/draft/deepseek4/forms.h"

#include <string.h>

#include "worker/model/deepseek4/config.h"

#define OFFICIAL_HEAD ".hc_head_fn", ".hc_head_base", ".hc_head_scale", ".norm.weight"
#define DS4_HEAD ".hc_head_fn.weight", ".hc_head_base.weight", ".hc_head_scale.weight", ".norm.weight"
#define ROOT_MIXER "output_hc_fn.weight", "output_hc_base.weight", "output_hc_scale.weight"
#define OFFICIAL_MTP ".enorm.weight", ".hnorm.weight", ".e_proj.weight", ".h_proj.weight"
#define OFFICIAL_DSPARK                                                                                      \
    ".main_proj.weight", ".main_norm.weight", ".markov_head.markov_w1.weight",                               \
        ".markov_head.markov_w2.weight", ".confidence_head.proj"
#define LUCEBOX "deepseek4-dflash-draft"

static const lks_v4_draft_form folder_mtp = {
    .is_mtp = true, .stem = "mtp", .head = {OFFICIAL_HEAD}, .mtp = {OFFICIAL_MTP}};

static const lks_v4_draft_form folder_dspark = {
    .stem = "mtp",
    .head = {OFFICIAL_HEAD},
    .dspark = {"dspark_block_size", "dspark_noise_token_id", "dspark_target_layer_ids", 0, OFFICIAL_DSPARK},
};

static const lks_v4_draft_form gguf_forms[] = {
    {.architecture = "deepseek4_mtp_support",
     .is_mtp = true,
     .stem = "mtp",
     .head = {DS4_HEAD},
     .mtp = {OFFICIAL_MTP}},
    {.architecture = LKS_V4_GGUF_ARCHITECTURE,
     .mark = "deepseek4.nextn_predict_layers",
     .is_mtp = true,
     .stem = "blk",
     .follows_target = true,
     .head = {ROOT_MIXER, ".nextn.shared_head_norm.weight"},
     .mtp = {".nextn.enorm.weight", ".nextn.hnorm.weight", ".nextn.eh_proj.weight", ".nextn.eh_proj.weight"}},
    {.architecture = "deepseek4-dspark",
     .stem = "mtp",
     .head = {DS4_HEAD},
     .dspark = {"dspark.block_size", "dspark.noise_token_id", "dspark.target_layer_ids", 0, OFFICIAL_DSPARK}},
    {.architecture = "dflash",
     .mark = "dflash.hyper_connection.count",
     .stem = "blk",
     .head = {ROOT_MIXER, "output_norm.weight"},
     .dspark = {"dflash.block_size", "tokenizer.ggml.mask_token_id", "dflash.target_layers", 1, "fc.weight",
                "enc.output_norm.weight", "markov_w1.weight", "markov_w2.weight", "conf_proj"}},
    {.architecture = LUCEBOX,
     .stem = "blk",
     .head = {ROOT_MIXER, "output_norm.weight"},
     .dspark = {LUCEBOX ".dflash.block_size", LUCEBOX ".dflash.mask_token_id",
                LUCEBOX ".dflash.capture_layer_ids", 0, "dflash.fc.weight", "dflash.hidden_norm.weight",
                "dflash.dspark.markov.w1", "dflash.dspark.markov.w2", "dflash.dspark.confidence"}},
};

static bool has_text(const lks_source *source, const char *key, const char *text) {
    const char *value = json_string_value(json_object_get(source->settings, key));
    return value && strcmp(value, text) == 0;
}

/* num_nextn_predict_layers says 1 in either release, so the tensors must tell. */
static const lks_v4_draft_form *find_folder_form(const lks_source *source) {
    if (!has_text(source, "model_type", LKS_V4_MODEL_TYPE) ||
        !lks_source_find(source, "mtp.0.attn_norm.weight"))
        return NULL;
    bool is_dspark = lks_source_find(source, "mtp.1.attn_norm.weight") ||
                     lks_source_find(source, "mtp.0.main_proj.weight");
    return is_dspark ? &folder_dspark : &folder_mtp;
}

const lks_v4_draft_form *lks_v4_find_draft_form(const lks_source *source) {
    if (source->format != LKS_FORMAT_GGUF)
        return find_folder_form(source);
    for (const lks_v4_draft_form *form = gguf_forms; form < gguf_forms + LKS_COUNT(gguf_forms); form++) {
        bool is_whole_model = form->follows_target && lks_source_find(source, "blk.0.attn_norm.weight");
        if (has_text(source, "general.architecture", form->architecture) && !is_whole_model &&
            (!form->mark || json_object_get(source->settings, form->mark)))
            return form;
    }
    return NULL;
}

bool lks_v4_is_targets_tensor(const lks_v4_draft_form *form, const char *name) {
    if (!form->architecture)
        return strncmp(name, "mtp.", strlen("mtp.")) != 0 || strstr(name, ".emb") ||
               lks_ends_with(name, ".head.weight");
    return form->follows_target &&
           (strcmp(name, "token_embd.weight") == 0 || strcmp(name, "output.weight") == 0 ||
            strcmp(name, "output_norm.weight") == 0);
}
