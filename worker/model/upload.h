/* worker/model/upload.h: moves weights from their files to a device, a bounded chunk at a time.
 * Whatever is read goes into the digest of its lks_weights. */
#ifndef LKS_WORKER_MODEL_UPLOAD_H
#define LKS_WORKER_MODEL_UPLOAD_H

#include "worker/model/weights.h"

uint32_t lks_weight_rows(const lks_weight *weight); /* of all its parts */
/* Widens a vector's parts into out, [lks_weight_rows]. */
bool lks_read_vector(lks_weights *weights, const lks_weight *weight, float *out, lks_error *err);
/* Allocates every weight on the device and fills in its slot. */
bool lks_upload_weights(lks_weights *weights, const lks_backend *backend, lks_device *device,
                        const lks_model_load_options *options, lks_error *err);
/* Reports a back end's fault while loading `what`, and returns false. */
bool lks_upload_fault(const lks_source *source, const char *what, const lks_fault *fault, lks_error *err);

#endif
