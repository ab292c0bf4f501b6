/* worker/draft/deepseek4/stages.h: what MTP and V4's DSpark share. Each is a few layers of the target's own
 * dimensions that have only a window, with a mixer for the target's head. */
#ifndef LKS_WORKER_DRAFT_DEEPSEEK4_STAGES_H
#define LKS_WORKER_DRAFT_DEEPSEEK4_STAGES_H

#include "worker/draft/deepseek4/forms.h"
#include "worker/draft/reader.h"
#include "worker/model/deepseek4/stack.h"

#define LKS_V4_MAX_STAGES 8

/* Starts zeroed. */
typedef struct {
    const lks_backend *backend;
    const lks_model *target;
    const lks_v4_config *config; /* the target's */
    const lks_v4_draft_form *form;
    lks_source *source; /* with `weights`, only until it is loaded */
    lks_weights weights;
    uint32_t count;
    lks_v4_layer layers[LKS_V4_MAX_STAGES];
    lks_mixer head_mixer;
    lks_model_tables tables;
    lks_drafter_place place;
    lks_v4_stack stack;
    lks_feature_reader reader;
    float *logits;
} lks_v4_stages;

/* Asks for the layers and the head's mixer. The drafter then asks for the rest of its weights. */
bool lks_v4_stages_open(lks_v4_stages *stages, const lks_backend *backend, const lks_model *target,
                        const lks_model_options *options, lks_error *err);
/* One of the form's names, in this stage if it belongs to one. */
lks_weight_name lks_v4_stages_name(const lks_v4_stages *stages, uint32_t stage, const char *name);
/* Ends the requests. Adds to info, which has its taps, all that follows from the stages. */
bool lks_v4_stages_describe(lks_v4_stages *stages, lks_pass read_pass, void *drafter, lks_drafter_info *info,
                            lks_error *err);
uint64_t lks_v4_stages_activation_bytes(const lks_v4_stages *stages, const lks_model_capacity *capacity);
/* Closes the files. */
bool lks_v4_stages_load(lks_v4_stages *stages, const lks_drafter_place *place, lks_digest *loaded,
                        lks_error *err);
/* Where a stage keeps its window. What the drafter itself keeps follows the last, at `count`. */
lks_v4_place lks_v4_stages_place(const lks_v4_stages *stages, uint32_t stage);
void lks_v4_stages_close(lks_v4_stages *stages);

#endif
