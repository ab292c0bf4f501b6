/* tests/fuzz/model.h: opens model files as a worker does before it reads any weight. */
#ifndef LKS_TESTS_FUZZ_MODEL_H
#define LKS_TESTS_FUZZ_MODEL_H

#include "tests/fuzz/fuzz.h"

/* Inputs are only headers. If the model at `path` lacks its tensors' data, this adds a hole to its file. */
void add_tensor_data(const char *path, const char *file);
/* drafter_path may be NULL. */
void try_model(const char *path, const char *drafter_path);

#endif
