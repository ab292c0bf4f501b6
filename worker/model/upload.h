/* worker/model/upload.h: moves weights from their files to a device, a bounded chunk at a time.
 * Whatever is read goes into the digest of its lks_weights. */
#ifndef LKS_WORKER_MODEL_UPLOAD_H
#define LKS_WORKER_MODEL_UPLOAD_H

#include "worker/model/weights.h"

/* Allocates every weight on the device and fills in its slot. */
bool lks_upload_weights(lks_weights *weights, const lks_backend *backend, lks_device *device,
                        const lks_model_load_options *options, lks_error *err);
/* Reports a back end's fault while loading `what`, and returns false. */
bool lks_upload_fault(const lks_source *source, const char *what, const lks_fault *fault, lks_error *err);

#endif
