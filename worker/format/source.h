/* worker/format/source.h: a model's files in either format, as settings and a table of tensors. */
#ifndef LKS_WORKER_FORMAT_SOURCE_H
#define LKS_WORKER_FORMAT_SOURCE_H

#include "kernels/quant/types.h"
#include "worker/format/file.h"
#include "worker/format/settings.h"

#define LKS_MAX_TENSOR_DIMS 8

typedef enum { LKS_FORMAT_GGUF, LKS_FORMAT_HUGGING_FACE } lks_format;

/* Elements that no kernel takes, but that loading can turn into some that one does. */
typedef enum {
    LKS_RAW_NONE,
    LKS_RAW_E4M3,
    LKS_RAW_E8M0,
    LKS_RAW_BYTE,
    LKS_RAW_I32,
    LKS_RAW_I64
} lks_raw_type;

typedef struct {
    char *name;
    const lks_type_info *type; /* NULL if Lockstep cannot run it: that is an error only once it is needed */
    lks_raw_type raw;          /* only without a type */
    char type_name[24];
    uint32_t n_dims;
    uint64_t shape[LKS_MAX_TENSOR_DIMS]; /* outermost first: rows, then columns */
    uint32_t file;
    uint64_t offset, bytes; /* within the file; bytes is 0 with neither `type` nor `raw` */
} lks_tensor;

/* Numbered through all its outer dimensions. */
static inline uint64_t lks_tensor_rows(const lks_tensor *tensor) {
    uint64_t rows = 1;
    for (uint32_t i = 0; i + 1 < tensor->n_dims; i++)
        rows *= tensor->shape[i];
    return rows;
}

typedef struct {
    lks_format format;
    char name[256];
    lks_file_path path;          /* the folder, or the first GGUF shard */
    lks_file_path settings_path; /* config.json, or that shard */
    json_t *settings;
    lks_file *files; /* all that determine the logits; the first holds the settings */
    uint32_t n_files;
    lks_tensor *tensors; /* sorted by name */
    size_t n_tensors, tensor_capacity;
} lks_source;

/* Reads the headers, and checks that every tensor lies within its file. The caller owns *out. */
bool lks_source_open(lks_source **out, const char *path, lks_error *err);
const lks_tensor *lks_source_find(const lks_source *source, const char *name);
lks_settings lks_source_settings(const lks_source *source, lks_error *problem);
/* The architecture that its settings name, if that is a drafter's, which cannot run alone, or "MTP" for a
 * GGUF that has nothing but a model's MTP layer. Otherwise NULL. */
const char *lks_source_drafter_architecture(const lks_source *source);
void lks_source_close(lks_source *source); /* Accepts NULL. */

/* For the readers of each format. */

/* Opens another file. The result is NULL on failure, and valid until the next call. */
const lks_file *lks_source_add_file(lks_source *source, const char *path, lks_error *err);
/* Adds a tensor of the newest file. Copies its name, and works out `file` and `bytes`. */
bool lks_source_add_tensor(lks_source *source, const lks_tensor *tensor, lks_error *err);

#endif
