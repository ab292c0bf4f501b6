/* kernels/mla/gpu/queue.cuh: a call's stream, and the stages that are queued on it. */
#pragma once

#include "kernels/gpu/device.cuh"
#include "kernels/gpu/reduce.cuh"
#include "kernels/mla/job.h"

/* One library may hold this folder for both vendors. */
#ifdef __CUDACC__
#define LKS_MLA_NAME(name) lks_mla_cuda_##name
#define LKS_MLA_VENDOR cuda_code
#else
#define LKS_MLA_NAME(name) lks_mla_hip_##name
#define LKS_MLA_VENDOR hip_code
#endif

namespace lks::mla {

constexpr uint32_t dim = LKS_MLA_DIM, tile_slots = LKS_MLA_TILE_SLOTS, no_row = LKS_MLA_NO_ROW;

/* The tokens whose weights and partials are in the workspace. */
struct batch {
    uint32_t first_token, n_tokens;
};

inline namespace LKS_MLA_VENDOR {

/* After an error, nothing more is queued. */
struct queue {
    GPU(Stream_t) stream;
    uint32_t n_processors, shared_bytes; /* the most that a block may ask for */
    gpu_error error;

    template <class... Parameters, class... Arguments>
    void launch(void (*kernel)(Parameters...), dim3 grid, uint32_t threads, size_t bytes,
                const Arguments &...arguments) {
        if (error == gpu_success && grid.x > 0)
            error = launch_kernel(kernel, {grid, threads, bytes, false}, stream, arguments...);
    }
};

/* The stages whose bits depend on the math. */
struct math_stages {
    void (*attend)(queue &to, const lks_mla_job &job);
    void (*find_dq)(queue &to, const lks_mla_job &job, batch tokens); /* and the weights */
    void (*find_partials)(queue &to, const lks_mla_job &job, batch tokens);
};

math_stages portable_stages();
/* Returns false if this build has no such code for the current card. */
bool find_tensor_stages(math_stages *stages);
void add_partials(queue &to, const lks_mla_job &job, batch tokens);

} // namespace LKS_MLA_VENDOR
} // namespace lks::mla
