/* worker/model/family.h: what a family of architectures provides. Its state is opaque to model.c. */
#ifndef LKS_WORKER_MODEL_FAMILY_H
#define LKS_WORKER_MODEL_FAMILY_H

#include "worker/model/weights.h"

/* As in lks_model_load_options. */
typedef struct {
    lks_layer_range layers;
    size_t page_offset;
    lks_taps taps;
    float *features;
} lks_layer_run;

typedef struct {
    const char *architectures; /* for messages: "llama, qwen2" */
    bool takes_fp8;            /* its config.json may have a quantization_config */
    /* architecture is a GGUF's general.architecture, or the model_type of config.json. */
    bool (*knows)(const char *architecture);
    /* Reads the settings and asks for the weights of every layer. Fills in info's family, dimensions,
     * context and rounds_kv, and its own part of limits. Sets *state as soon as there is something to close.
     */
    bool (*open)(void **state, const char *architecture, const lks_model_options *options,
                 lks_weights *weights, lks_model_info *info, lks_limits *limits, lks_error *err);
    /* Fills in what the layer takes of a page, a seat and a checkpoint. */
    void (*measure_state)(const void *state, uint32_t layer, lks_layer_info *info);
    /* What `prepare` allocates. */
    uint64_t (*activation_bytes)(const void *state, uint32_t max_rows);
    /* residual is [max_rows][info.residual_width]: all that one layer may pass to the next. */
    bool (*prepare)(void *state, const lks_backend *backend, lks_device *device, uint32_t max_rows,
                    float *residual, lks_fault *fault);
    /* Starts the residual of the step's rows, at least one, from their tokens. */
    void (*embed)(const void *state);
    /* Runs the step's rows, at least one, through these layers, and captures their taps. */
    void (*advance)(const void *state, const lks_layer_run *run);
    /* Writes the logits of the step's output rows, at least one, from the rows that `advance` left. */
    void (*project)(const void *state, float *logits);
    lks_model_tables (*tables)(const void *state);
    void (*close)(void *state); /* Accepts NULL. */
} lks_family;

extern const lks_family lks_llama_family, lks_v4_family;

/* NULL if the model is of another family. */
const void *lks_model_state(const lks_model *model, const lks_family *family);

#endif
