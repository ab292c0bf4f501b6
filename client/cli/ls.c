#include <string.h>

#include "client/cli/commands.h"
#include "client/cli/io.h"
#include "client/hub/hub.h"
#include "proto/utf8.h"

static void print_table(const lks_hub_models *models) {
    size_t width = 0;
    for (size_t i = 0; i < models->count; i++)
        if (strlen(models->items[i].name) > width)
            width = strlen(models->items[i].name);
    for (size_t i = 0; i < models->count; i++) {
        const lks_hub_model *model = &models->items[i];
        lks_utf8_clean_line(model->name);
        printf("%-*s  %-11s  %9s\n", (int)width, model->name, model->format,
               lks_size_label(model->bytes).text);
    }
    if (models->count == 0)
        lks_log(LKS_LOG_INFO, "no models are downloaded; `lockstep pull owner/name` fetches one");
}

static bool print_json(const lks_hub_models *models, lks_error *err) {
    json_t *list = json_array();
    bool ok = list || lks_out_of_memory(err);
    for (size_t i = 0; ok && i < models->count; i++) {
        const lks_hub_model *model = &models->items[i];
        json_t *item = json_pack("{sssssssI}", "name", model->name, "path", model->path, "format",
                                 model->format, "bytes", (json_int_t)model->bytes);
        if (json_array_append_new(list, item) != 0)
            ok = lks_fail(err, LKS_EINVAL, "the path %s cannot be written as JSON", model->path);
    }
    if (ok)
        lks_print_json(list);
    json_decref(list);
    return ok;
}

bool lks_command_ls(const lks_options *options, lks_error *err) {
    lks_hub_models models = {0};
    bool ok = lks_hub_list(&models, err);
    if (ok && options->json)
        ok = print_json(&models, err);
    else if (ok)
        print_table(&models);
    lks_hub_models_free(&models);
    return ok;
}
