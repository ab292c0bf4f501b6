/* worker/model/deepseek4/stack.h: DeepSeek V4's layers at work, for the model and for a drafter made of them.
 */
#ifndef LKS_WORKER_MODEL_DEEPSEEK4_STACK_H
#define LKS_WORKER_MODEL_DEEPSEEK4_STACK_H

#include "worker/model/deepseek4/tensors.h"

/* The activations of a run of layers. The buffers are device memory with a row for each of a step's. */
typedef struct {
    const lks_v4_config *config;
    const lks_backend *backend;
    lks_device *device;
    lks_latent_form plain_form, compressed_form;
    float *residual; /* [LKS_STREAMS][hidden] */
    float *inputs;   /* what the first matmul of either half of a layer gives */
    float *queries;  /* and then the output's groups */
    float *window_rows;
    uint32_t *chosen;
    float *output; /* [hidden], free between layers */
} lks_v4_stack;

/* Where a layer keeps its state. */
typedef struct {
    size_t page_offset, seat_offset, checkpoint_offset;
    uint32_t first_position; /* see lks_latent_attention */
    bool keeps_nothing;      /* it leaves its seat and checkpoints as they are */
} lks_v4_place;

/* NULL for a model of another family. It lives as long as the model. */
const lks_v4_config *lks_v4_config_of(const lks_model *model);

/* Fills in what a layer of this ratio takes of a page, a seat and a checkpoint. */
void lks_v4_measure_state(const lks_v4_config *config, uint32_t ratio, lks_layer_info *info);
/* What lks_v4_prepare allocates. */
uint64_t lks_v4_activation_bytes(const lks_v4_config *config, uint32_t max_rows);
/* config and residual are borrowed. */
bool lks_v4_prepare(lks_v4_stack *stack, const lks_v4_config *config, const lks_backend *backend,
                    lks_device *device, uint32_t max_rows, float *residual, lks_fault *fault);

/* The rest issue operations, inside a pass. */

/* Starts every stream from the step's tokens. */
void lks_v4_embed(const lks_v4_stack *stack, const lks_matrix *table);
void lks_v4_run_layer(const lks_v4_stack *stack, const lks_v4_layer *layer, const lks_v4_place *place);
/* Only makes a layer's window rows from the device's operand, which stays as it is, and keeps them. */
void lks_v4_keep_window(const lks_v4_stack *stack, const lks_v4_layer *layer, const lks_v4_place *place);
/* Writes the logits of the step's output rows. */
void lks_v4_project(const lks_v4_stack *stack, const lks_mixer *mixer, const lks_matrix *head, float *logits);

#endif
