/* worker/model/model.h: a model of any family, from its files to its forward pass. Use it from one thread. */
#ifndef LKS_WORKER_MODEL_MODEL_H
#define LKS_WORKER_MODEL_MODEL_H

#include "kernels/backend.h"
#include "proto/digest.h"
#include "proto/vocabulary.h"
#include "worker/format/source.h"

typedef struct lks_model lks_model;
typedef struct lks_expert_store lks_expert_store;

typedef struct {
    const char *path;       /* a GGUF file or shard, a folder with one GGUF, or a Hugging Face folder */
    const char *quant;      /* "q8_0" or "q4_0" quantizes matrices as they load; NULL or "" leaves them */
    bool skips_kv_rounding; /* in a family that rounds its cache beyond f16 */
} lks_model_options;

typedef struct {
    uint32_t first, count;
} lks_layer_range;

#define LKS_MAX_TAPS 32

/* The layers whose outputs a drafter reads. A row's features are those outputs side by side, each `hidden`
 * wide. A residual of several streams gives their mean, or with is_whole all of them. */
typedef struct {
    uint32_t count, layers[LKS_MAX_TAPS];
    bool is_whole;
} lks_taps;

typedef struct {
    const lks_matrix *embedding, *head;
} lks_model_tables;

typedef struct {
    uint64_t weight_bytes;               /* in the back end's layout */
    size_t page_bytes;                   /* a page holds its layers in order */
    size_t seat_bytes, checkpoint_bytes; /* and so do these, in multiples of 16 */
    uint64_t bank_bytes;                 /* of the weights, the routed experts' */
    uint64_t expert_bytes;               /* what one of them takes in an expert cache */
} lks_layer_info;

/* The whole model. What it points to lives as long as the model. */
typedef struct {
    const char *name;        /* one line of valid UTF-8 */
    const char *family;      /* "mistral", or the architecture as a GGUF names it */
    const char *weight_type; /* the type that holds the most bytes once loaded, such as "Q4_K" */
    uint32_t n_layers, hidden, vocab;
    uint32_t residual_width; /* the floats that carry a row from one layer to the next */
    uint32_t context;        /* the most positions that the model supports */
    uint64_t parameters;
    size_t page_bytes;                   /* of one KV page, with every layer */
    size_t seat_bytes, checkpoint_bytes; /* likewise; 0 where pages hold all of a sequence's state */
    bool rounds_kv;
    uint32_t selects_from;    /* the first position at which an indexer leaves rows out, or 0 without one */
    uint64_t weight_bytes;    /* in the back end's layout */
    uint64_t bytes_per_token; /* of weights that one decoding step reads, in the file's layout */
    const lks_layer_info *layers;
    /* The weights that come with the first layer and with the last. Each counts those that they share. */
    uint64_t first_bytes, last_bytes, tied_bytes;
    lks_digest stamp; /* of the files' identities, sizes and times */
} lks_model_info;

static inline uint32_t lks_feature_width(const lks_model_info *info, const lks_taps *taps) {
    return taps->count * (taps->is_whole ? info->residual_width : info->hidden);
}

/* The largest step that will run. */
typedef struct {
    uint32_t max_rows, max_outputs;
} lks_model_capacity;

/* Called from the loading thread after each chunk of weights. Returning false cancels the load. */
typedef bool (*lks_model_progress)(void *context, uint64_t done_bytes, uint64_t total_bytes);

typedef struct {
    lks_layer_range layers; /* with none, nothing is read or allocated unless it lends its tables */
    size_t page_offset;     /* of the first of them in a slot. It starts a seat and a checkpoint. */
    bool lends_tables;      /* then it loads the embedding and the head whatever its layers are */
    lks_taps taps;
    float *features; /* device memory, [max_rows]: every pass writes the taps among its layers there */
    lks_model_capacity capacity;
    uint64_t expert_cache, expert_ram; /* with the first, experts stream and the files stay open */
    uint32_t threads;                  /* that read and convert; 0 is all */
    lks_model_progress progress;       /* may be NULL */
    void *progress_context;
} lks_model_load_options;

/* Reads headers only, and checks the configuration and every tensor's shape, type and place in its file.
 * The caller owns *out, which is NULL on failure. backend is borrowed. */
bool lks_model_open(lks_model **out, const lks_backend *backend, const lks_model_options *options,
                    lks_error *err);
const lks_model_info *lks_model_describe(const lks_model *model);
/* Reads the tokenizer, chat template and sampling defaults. A model without them is no error.
 * The caller owns *out. Call it before lks_model_load, which closes the files. */
bool lks_model_read_vocabulary(const lks_model *model, lks_vocabulary *out, lks_error *err);
/* Only until lks_model_load. */
const lks_source *lks_model_files(const lks_model *model);

/* What it needs of the device's scratch memory, but for a capacity. */
const lks_limits *lks_model_limits(const lks_model *model);
/* The most device memory that lks_model_load takes besides weights. */
uint64_t lks_model_activation_bytes(const lks_model *model, const lks_model_capacity *capacity);
/* Once. Reads the layers' weights. Fails if a file has changed since it was opened. The caller reserves
 * scratch memory and attaches pages, since a drafter may share them. What it allocates belongs to the device,
 * after a failure too. */
bool lks_model_load(lks_model *model, lks_device *device, const lks_model_load_options *options,
                    lks_error *err);
/* Of the settings and the weights that loading read. Names and thread counts play no part, and times only
 * where they stand for experts that stream. */
lks_digest lks_model_loaded_digest(const lks_model *model);
lks_expert_store *lks_model_expert_store(const lks_model *model); /* NULL unless experts stream */
lks_model_tables lks_model_lend_tables(const lks_model *model);   /* once it is loaded with lends_tables */

/* The lks_pass of a loaded model: backend->run(device, step, lks_model_pass, model, samples, fault).
 * It samples every output, and only the last layer has any. Either n_rows or n_outputs may be 0. */
void lks_model_pass(void *model, const lks_step *step);
/* Device memory, [n_rows][residual_width]. Without the first layer, the caller fills it before a pass;
 * without the last, the pass leaves there what the next layer needs. */
float *lks_model_residual(const lks_model *model);
/* Device memory, [n_outputs][vocab] of the last step. */
const float *lks_model_logits(const lks_model *model);

void lks_model_close(lks_model *model); /* After the device, which it does not touch. Accepts NULL. */

#endif
