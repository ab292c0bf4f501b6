#include "tests/layout/scene.h"

#include <string.h>

static void read_flags(scene *self, const char *line) {
    lks_options_init(&self->options, LKS_COMMAND_DAEMON);
    self->options.model = "m.gguf";
    snprintf(self->words, sizeof self->words, "%s", line);
    for (char *rest = self->words, *word; (word = strsep(&rest, " "));) {
        const char *name = word[0] == '-' ? strsep(&word, "=") + 2 : "worker";
        EXPECT(lks_options_set(&self->options, name, word, &self->error), "%s", self->error.text);
    }
}

static void add_drafter(lks_model_message *model) {
    model->drafter = (lks_drafter_facts){.kind = LKS_DRAFTER_DFLASH,
                                         .reads_features = true,
                                         .page_bytes = 2 * MIB,
                                         .weight_bytes = 768 * MIB,
                                         .borrows_tables = true};
    model->page_bytes += model->drafter.page_bytes;
}

void set_scene(scene *self, const char *line) {
    static const lks_device_message cpu = {.architecture = "avx2", .math = "portable", .kernel_version = 1};
    static const lks_device_message gpu = {.architecture = "sm_90",
                                           .math = "tensor",
                                           .kernel_version = 1,
                                           .own_memory = true,
                                           .free_bytes = 80 * GIB};
    static const lks_device_message unified = {
        .architecture = "gfx1151", .math = "portable", .kernel_version = 1};
    *self = (scene){.demand = {&self->options, &self->options.workers, .host = {80 * GIB, 80 * GIB}}};
    read_flags(self, line);
    for (size_t i = 0; i < SCENE_LAYERS; i++)
        self->layers[i] = (lks_layer_size){.weight_bytes = 448 * MIB, .page_bytes = MIB};
    for (uint32_t i = 0; i < self->options.workers.count; i++) {
        const lks_worker_option *flag = &self->options.workers.items[i];
        self->devices[i] = !lks_is_gpu(flag) ? cpu : strcmp(flag->backend, "hip") == 0 ? unified : gpu;
        if (flag->index >= 8)
            snprintf(self->devices[i].architecture, sizeof gpu.architecture, "sm_80");
        self->models[i] = (lks_model_message){
            .n_layers = SCENE_LAYERS,
            .vocab = 1000,
            .context = 32768,
            .chunk = self->devices[i].own_memory ? 2048 : 32,
            .page_bytes = SCENE_LAYERS * MIB,
            .layers = {.data = (char *)self->layers, .size = sizeof self->layers},
            .first_bytes = 256 * MIB,
            .last_bytes = 256 * MIB,
            .tied_bytes = 256 * MIB,
            .scratch_bytes = 256 * MIB,
            .handoff_row_bytes = 4000,
        };
        if (lks_drafter_path(&self->options))
            add_drafter(&self->models[i]);
        self->demand.devices[i] = &self->devices[i];
        self->demand.models[i] = &self->models[i];
    }
}

void set_memory(scene *self, machine gib) {
    self->demand.host = (lks_host_memory){gib.limit * GIB, gib.available * GIB};
    for (size_t i = 0; i < LKS_MAX_WORKERS; i++)
        self->devices[i].free_bytes = gib.card * GIB;
}

bool arrange(scene *self) {
    return lks_arrange_check_flags(&self->options.workers, &self->error) &&
           lks_arrange(&self->demand, &self->layout, &self->error);
}

void expect_lanes(const scene *self, const char *flags, const char *want) {
    lks_buffer text = {0};
    for (const lks_lane *lane = self->layout.lanes; lane < self->layout.lanes + self->layout.n_lanes;
         lane++) {
        lks_worker_set workers = 0;
        lks_buffer_printf(&text, " %s%s", lane->roles & LKS_ROLE_PREFILL ? "p" : "",
                          lane->roles & LKS_ROLE_VERIFY ? "v" : "");
        for (uint32_t i = 0; i < lane->n_stages; i++) {
            lks_buffer_printf(&text, "%c%u", i ? ',' : ':', lane->stages[i]);
            workers |= 1u << lane->stages[i];
        }
        assert_int_equal(lane->workers, workers);
    }
    EXPECT(text.data && strcmp(text.data + 1, want) == 0, "%s: got%s", flags, text.data);
    lks_buffer_free(&text);
}
