/* client/cli/npy.h: writes rows of f32 as a NumPy file, which appears only when it is whole. */
#ifndef LKS_CLIENT_CLI_NPY_H
#define LKS_CLIENT_CLI_NPY_H

#include <stdio.h>

#include "client/lib/calls.h"

typedef struct {
    const char *name; /* as the user gave it */
    char target[LKS_PATH_BYTES], temporary[LKS_PATH_BYTES + 16];
    bool in_place; /* a pipe or a device cannot be replaced */
    FILE *file;
    char folder[LKS_PATH_BYTES]; /* of target */
    bool has_name;               /* the file exists as `temporary` */
} lks_npy;

/* Checks that path can be written, and creates nothing yet. */
bool lks_npy_prepare(lks_npy *npy, const char *path, lks_error *err);
bool lks_npy_write_row(void *npy, const lks_logits_row *row, lks_error *err); /* an lks_on_logits */
bool lks_npy_commit(lks_npy *npy, lks_error *err);
/* Removes whatever was not committed. Accepts a zeroed lks_npy. */
void lks_npy_close(lks_npy *npy);

#endif
