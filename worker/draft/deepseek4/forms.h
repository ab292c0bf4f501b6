/* worker/draft/deepseek4/forms.h: where DeepSeek V4's own drafters keep their tensors and settings. */
#ifndef LKS_WORKER_DRAFT_DEEPSEEK4_FORMS_H
#define LKS_WORKER_DRAFT_DEEPSEEK4_FORMS_H

#include "worker/format/source.h"

/* A tensor's name that starts with a dot follows the stem and number of a layer: the first layer's for what
 * comes before the layers, and the last one's for what comes after. */
typedef struct {
    const char *architecture; /* of a GGUF, or NULL for a folder */
    const char *mark;         /* NULL, or a key without which that architecture means something else */
    bool is_mtp;
    const char *stem;
    bool follows_target; /* its layers are numbered on from the target's */
    struct {
        const char *projection, *base, *scale, *norm;
    } head;
    struct {
        const char *token_norm, *streams_norm;
        const char *token_projection, *streams_projection; /* one name: they lie side by side in each row */
    } mtp;
    struct {
        const char *block_key, *mask_key, *taps_key;
        uint32_t first_layer; /* what the file calls the output of layer 0 */
        const char *projection, *norm;
        const char *markov_table, *markov_projection, *confidence;
    } dspark;
} lks_v4_draft_form;

/* NULL unless the files hold such a drafter. They may hold its target too. */
const lks_v4_draft_form *lks_v4_find_draft_form(const lks_source *source);
/* Whether the tensor is the target's, or a copy of one, and so no part of the drafter. */
bool lks_v4_is_targets_tensor(const lks_v4_draft_form *form, const char *name);

#endif
