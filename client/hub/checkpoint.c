#include "client/hub/checkpoint.h"

#include <jansson.h>
#include <string.h>
#include <unistd.h>

#define CONFIG "config.json"
#define WEIGHTS "model.safetensors"
#define INDEX "model.safetensors.index.json"

static const char *const text_files[] = {"tokenizer.json", "tokenizer_config.json"};
static const char *const settings_files[] = {
    CONFIG,
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
};

bool lks_hub_is_checkpoint(const lks_hub_files *files) {
    return lks_hub_files_find(files, CONFIG) &&
           (lks_hub_files_find(files, WEIGHTS) || lks_hub_files_find(files, INDEX));
}

static bool add_if_present(lks_hub_files *out, const lks_hub_files *files, const char *name, lks_error *err) {
    const lks_hub_file *file = lks_hub_files_find(files, name);
    return !file || lks_hub_files_find(out, name) ||
           lks_hub_files_add(out, name, file->size, file->hash, err);
}

bool lks_hub_checkpoint_settings(lks_hub_files *out, const lks_hub_files *files, lks_error *err) {
    bool ok = true;
    for (size_t i = 0; ok && i < LKS_COUNT(settings_files); i++)
        ok = add_if_present(out, files, settings_files[i], err);
    for (size_t i = 0; ok && i < LKS_COUNT(text_files); i++)
        ok = add_if_present(out, files, text_files[i], err);
    /* It cannot be read, but its presence lets the loader say why the model takes no text. */
    if (ok && !lks_hub_files_find(files, "tokenizer.json"))
        ok = add_if_present(out, files, "tokenizer.model", err);
    return ok && (lks_hub_files_find(files, WEIGHTS) || add_if_present(out, files, INDEX, err));
}

/* NULL if it cannot be read. Python writes JSON that jansson refuses, such as NaN. */
static json_t *load_json(const char *folder, const char *name) {
    lks_hub_path path;
    return lks_hub_path_set(&path, NULL, "%s/%s", folder, name) ? json_load_file(path.text, 0, NULL) : NULL;
}

static bool add_shards(lks_hub_files *out, const lks_hub_files *files, json_t *weight_map, lks_error *err) {
    if (json_object_size(weight_map) == 0)
        return lks_fail(err, LKS_EFORMAT, INDEX " is not JSON with a weight_map");
    const char *tensor;
    json_t *value;
    json_object_foreach(weight_map, tensor, value) {
        const char *shard = json_string_value(value);
        if (!shard || !lks_hub_files_find(files, shard))
            return lks_fail(err, LKS_EFORMAT, INDEX " puts %s in %s, which is missing", tensor,
                            shard ? shard : "a file");
        if (!add_if_present(out, files, shard, err))
            return false;
    }
    return true;
}

bool lks_hub_checkpoint_weights(lks_hub_files *out, const lks_hub_files *files, const char *folder,
                                lks_error *err) {
    if (lks_hub_files_find(files, WEIGHTS))
        return add_if_present(out, files, WEIGHTS, err);
    json_t *index = load_json(folder, INDEX);
    bool ok = add_shards(out, files, json_object_get(index, "weight_map"), err);
    json_decref(index);
    return ok;
}

bool lks_hub_checkpoint_mark_absent(const lks_hub_repository *repository, const char *commit,
                                    const lks_hub_files *files, lks_error *err) {
    bool ok = true;
    for (size_t i = 0; ok && i < LKS_COUNT(text_files); i++) {
        lks_hub_path marker;
        ok = lks_hub_files_find(files, text_files[i]) ||
             (lks_hub_absence_marker(&marker, repository, commit, text_files[i], err) &&
              lks_hub_write_text(marker.text, "", err));
    }
    return ok;
}

bool lks_hub_checkpoint_has_text_files(const lks_hub_repository *repository, const char *commit,
                                       const lks_hub_files *files) {
    for (size_t i = 0; i < LKS_COUNT(text_files); i++) {
        lks_hub_path marker;
        if (!lks_hub_files_find(files, text_files[i]) &&
            (!lks_hub_absence_marker(&marker, repository, commit, text_files[i], NULL) ||
             access(marker.text, F_OK) != 0))
            return false;
    }
    return true;
}

bool lks_hub_checkpoint_generates_text(const char *folder) {
    json_t *config = load_json(folder, CONFIG);
    const char *architecture = json_string_value(json_array_get(json_object_get(config, "architectures"), 0));
    static const char *const marks[] = {"ForCausalLM", "DFlash", "DSpark", "Qwen3_5ForConditionalGeneration",
                                        "Qwen3_5MoeForConditionalGeneration"};
    bool generates = !architecture;
    for (size_t i = 0; !generates && i < LKS_COUNT(marks); i++)
        generates = strstr(architecture, marks[i]) != NULL;
    json_decref(config);
    return generates;
}
