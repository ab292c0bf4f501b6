#include "tests/fuzz/model.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/fuzz/vocabulary.h"
#include "worker/draft/drafter.h"
#include "worker/format/text.h"

#define MOST_FILE_BYTES (1ull << 40)

/* Opening asks a back end only for sizes, and the real ones are slow to compile. */
static size_t matrix_bytes(lks_type type, uint32_t rows, uint32_t cols) {
    return rows * lks_row_bytes(type, cols);
}

static size_t bank_bytes(lks_type type, uint32_t n_experts, uint32_t rows, uint32_t cols) {
    return n_experts * matrix_bytes(type, rows, cols);
}

static const lks_backend sizes_only = {.name = "cpu", .matrix_bytes = matrix_bytes, .bank_bytes = bank_bytes};
static const lks_model_capacity capacity = {.max_rows = 64, .max_outputs = 4};

const lks_backend *lks_backend_get(void) {
    return &sizes_only;
}

void add_tensor_data(const char *path, const char *file) {
    static const char words[] = "its tensor data needs at least ";
    lks_source *source = NULL;
    lks_error err = {0};
    const char *need = accepted(lks_source_open(&source, path, &err), &err) ? NULL : strstr(err.text, words);
    uint64_t size = need ? strtoull(need + strlen(words), NULL, 10) : 0;
    if (size > 0 && size <= MOST_FILE_BYTES)
        CHECK(truncate(file, (off_t)size) == 0);
    lks_source_close(source);
}

/* Apart from the model, so that a tokenizer is reached without a whole set of tensors. */
static bool try_source(const char *path) {
    lks_source *source = NULL;
    lks_vocabulary vocabulary = {0};
    lks_error err = {0};
    if (!accepted(lks_source_open(&source, path, &err), &err))
        return false;
    for (size_t i = 0; i < source->n_tensors; i++) {
        const lks_tensor *tensor = &source->tensors[i];
        uint64_t size = source->files[tensor->file].size;
        CHECK(tensor->bytes <= size && tensor->offset <= size - tensor->bytes);
        CHECK(lks_source_find(source, tensor->name) == tensor);
    }
    if (accepted(lks_source_read_vocabulary(source, 1000, &vocabulary, &err), &err))
        try_tokenizer(&vocabulary, (span){"a b", 3});
    lks_vocabulary_free(&vocabulary);
    lks_source_close(source);
    return true;
}

static void try_drafter(const char *path, const lks_model *target) {
    lks_drafter *drafter = NULL;
    lks_error err = {0};
    lks_model_options options = {.path = path};
    if (!accepted(lks_drafter_open(&drafter, lks_backend_get(), target, &options, &err), &err))
        return;
    const lks_drafter_info *info = lks_drafter_describe(drafter);
    CHECK(info->facts.most_drafts <= LKS_MAX_DRAFTS && info->taps.count <= LKS_MAX_TAPS);
    for (uint32_t i = 0; i < info->taps.count; i++)
        CHECK(info->taps.layers[i] < lks_model_describe(target)->n_layers);
    (void)lks_drafter_activation_bytes(drafter, &capacity);
    lks_drafter_close(drafter);
}

void try_model(const char *path, const char *drafter_path) {
    lks_model *model = NULL;
    lks_error err = {0};
    lks_model_options options = {.path = path};
    if (!try_source(path) || !accepted(lks_model_open(&model, lks_backend_get(), &options, &err), &err))
        return;
    const lks_model_info *info = lks_model_describe(model);
    CHECK(info->n_layers > 0 && info->hidden > 0 && info->vocab > 0 && info->context > 0);
    CHECK(lks_model_activation_bytes(model, &capacity) > 0);
    if (drafter_path)
        try_drafter(drafter_path, model);
    lks_model_close(model);
}
