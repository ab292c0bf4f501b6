/* kernels/gpu/only_portable.cu: the back end of a build without tensor cores. */
#include "kernels/gpu/ops.cuh"

const lks_backend *lks_backend_get(void) {
    static const lks_backend backend = lks::portable_table();
    return &backend;
}
