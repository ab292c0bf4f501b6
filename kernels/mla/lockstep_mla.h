/* lockstep_mla.h: DeepSeek V4's sparse attention, forward and backward. The manual is docs/sparse-mla.md.
 *
 * Each token attends to the rows of kv that its indices name. A row is both key and value, for all heads.
 * Arrays are contiguous and on the call's device. Those of bf16, and the workspace, are aligned to 16 bytes.
 * Outputs overlap nothing. On a GPU, a call queues kernels on the stream, which belongs to the current
 * device: it does not wait or allocate, and may be captured in a graph. Any number of threads may call at
 * once. */
#ifndef LOCKSTEP_MLA_H
#define LOCKSTEP_MLA_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later releases may add codes: treat any that is not LOCKSTEP_MLA_OK as a failure. */
typedef enum {
    LOCKSTEP_MLA_OK = 0,
    LOCKSTEP_MLA_INVALID = 1,     /* a bad size, pointer or setting; nothing was written */
    LOCKSTEP_MLA_NO_MEMORY = 2,   /* for the CPU's threads */
    LOCKSTEP_MLA_UNSUPPORTED = 3, /* this build or this card lacks the device or the math */
    LOCKSTEP_MLA_DEVICE = 4       /* the GPU's runtime reported an error */
} lockstep_mla_code;

typedef enum { LOCKSTEP_MLA_CPU = 0, LOCKSTEP_MLA_CUDA = 1, LOCKSTEP_MLA_HIP = 2 } lockstep_mla_device;

typedef enum {
    LOCKSTEP_MLA_FASTEST = 0,  /* tensor where there is one, else portable */
    LOCKSTEP_MLA_PORTABLE = 1, /* the same bits on every device */
    LOCKSTEP_MLA_TENSOR = 2    /* NVIDIA's tensor cores, from sm_80 on */
} lockstep_mla_math;

/* Start from zeros. Later releases may add fields at the end, for which zero will mean today's behaviour. */
typedef struct {
    size_t size;     /* sizeof(lockstep_mla_problem) */
    int32_t device;  /* a lockstep_mla_device */
    int32_t math;    /* a lockstep_mla_math */
    int32_t plain;   /* 1: slower code that gives the same bits, to check the fast one */
    int32_t threads; /* on the CPU; 0 takes every core */
    void *stream;    /* a cudaStream_t or hipStream_t */

    int64_t n_tokens, n_heads, n_kv_rows, topk;
    int64_t width; /* 512, or 576, of which the last 64 columns are never read and get a gradient of zero */
    double scale;  /* of the scores, rounded to f32 */

    const void *q;          /* bf16 [n_tokens][n_heads][width] */
    const void *kv;         /* bf16 [n_kv_rows][width] */
    const int32_t *indices; /* [n_tokens][topk]; one that names no row, such as -1, is an empty slot */
    const float *sink;      /* [n_heads], or NULL */

    /* Unless n_sequences is 0, sequence s has the tokens and the rows from its starts up to the next, and its
     * indices count from its first row. Rows outside kv do not exist, and a token in no sequence has none. */
    int64_t n_sequences;
    const int32_t *token_starts, *kv_starts; /* [n_sequences + 1], ascending */
} lockstep_mla_problem;

typedef struct {
    size_t size; /* sizeof(lockstep_mla_gradients) */
    /* What the forward pass gave, and the gradients for them. dlse may be NULL. */
    const void *o, *d_o;
    const float *lse, *dlse;
    /* Shaped as q, kv and sink, and overwritten. dsink is NULL if and only if the sink is. */
    void *dq, *dkv;
    float *dsink;
    /* Any size from the least on gives the same bits. Its contents do not matter before or after. */
    void *workspace;
    size_t workspace_bytes;
} lockstep_mla_gradients;

/* o is bf16 [n_tokens][n_heads][512], and lse [n_tokens][n_heads]. It needs no workspace. */
lockstep_mla_code lockstep_mla_forward(const lockstep_mla_problem *problem, void *o, float *lse);

/* The least that the backward pass takes, and the size from which it gains little. Either pointer may be
 * NULL. The problem's arrays are not looked at. */
lockstep_mla_code lockstep_mla_workspace(const lockstep_mla_problem *problem, size_t *least_bytes,
                                         size_t *good_bytes);
lockstep_mla_code lockstep_mla_backward(const lockstep_mla_problem *problem,
                                        const lockstep_mla_gradients *gradients);

/* Whether the library was built for a lockstep_mla_device. */
int lockstep_mla_is_built_for(int32_t device);
/* One line about this thread's latest failure, valid until its next. */
const char *lockstep_mla_error(void);
const char *lockstep_mla_version(void);

#ifdef __cplusplus
}
#endif

#endif
