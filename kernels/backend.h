/* kernels/backend.h: the operations that a model is written in, once for every device.
 * Use a device from one thread, except for copy_pages and pin. A `float *` is device memory unless it says
 * otherwise, and rows are contiguous. The formulas are in docs/arithmetic.md. */
#ifndef LKS_KERNELS_BACKEND_H
#define LKS_KERNELS_BACKEND_H

#include "kernels/experts.h"
#include "kernels/latent.h"
#include "kernels/quant/types.h"
#include "kernels/recurrence.h"
#include "kernels/sampling.h"
#include "kernels/streams.h"

#ifdef __cplusplus
extern "C" {
#endif

#define LKS_PORTABLE_VERSION 1 /* its kernel_version, on every device */
#define LKS_MATRIX_ROW_STEP 64
#define LKS_MAX_MATMUL_PARTS 16
#define LKS_MAX_HEAD_DIM 256
#define LKS_MAX_THRESHOLDS 16

typedef enum {
    LKS_STATUS_OK,
    LKS_STATUS_NO_DEVICE,
    LKS_STATUS_NO_MEMORY,
    LKS_STATUS_UNSUPPORTED,
    LKS_STATUS_FAULT,
} lks_status;

typedef struct {
    lks_status status;
    char text[200];
} lks_fault;

/* Fills in the fault and returns false. */
bool lks_fault_set(lks_fault *fault, lks_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

typedef struct lks_device lks_device;
typedef struct lks_matrix lks_matrix; /* weights, in the back end's own layout */

typedef struct {
    char name[96];           /* "NVIDIA H100 80GB HBM3" */
    char architecture[24];   /* "sm_90" or "avx2" */
    const char *math;        /* "portable" or "tensor" */
    uint32_t kernel_version; /* changes whenever bits do */
    bool own_memory;         /* false: it shares the host's memory and computes in the arena */
    bool needs_pins;         /* then it reaches only the slots and experts that have been given to `pin` */
    uint64_t free_bytes;     /* of its own memory, now */
    bool has_graphs, has_plain;
    uint32_t threads;      /* 0 where threads do not apply */
    uint32_t default_rows; /* a good prefill width */
    /* Row counts n for which n and n + 1 take different code, for `lockstep check`. */
    uint32_t thresholds[LKS_MAX_THRESHOLDS], n_thresholds;
} lks_device_info;

typedef struct {
    uint32_t vocab;
    uint32_t n_heads, n_kv_heads, head_dim; /* head_dim is even */
} lks_shape;

/* What the device's scratch memory must hold. */
typedef struct {
    uint32_t max_rows, max_outputs;
    uint32_t max_cols; /* of any matrix */
    uint32_t vocab;
    uint32_t n_heads, n_kv_heads, head_dim; /* head_dim is even. All are 0 if `attention` is never used. */
    lks_shape draft;                        /* of a second model, or zero */
    /* These serve both models. */
    uint32_t stream_dim; /* of a mixer, or 0 */
    lks_expert_limits experts;
    lks_latent_limits latent;
} lks_limits;

LKS_SHARED lks_shape lks_shape_of(const lks_limits *limits, bool is_draft) {
    lks_shape target = {limits->vocab, limits->n_heads, limits->n_kv_heads, limits->head_dim};
    return is_draft ? limits->draft : target;
}

/* A KV page is f16 [layer][K, V][kv head][LKS_KV_PAGE_ROWS][lks_kv_row_width], with zeros past head_dim.
 * K is stored after RoPE, which pairs element i with i + half of those that it turns. */
LKS_SHARED uint32_t lks_kv_row_width(uint32_t head_dim) {
    return (head_dim + 7) / 8 * 8;
}

LKS_SHARED size_t lks_kv_layer_bytes(uint32_t n_kv_heads, uint32_t head_dim) {
    return (size_t)2 * n_kv_heads * LKS_KV_PAGE_ROWS * lks_kv_row_width(head_dim) * sizeof(uint16_t);
}

/* Consecutive rows of one sequence. Spans lie in the step's rows in order, and may share a page that
 * they have at the same position. */
typedef struct {
    uint32_t n_rows;
    uint32_t position;     /* of the first row */
    const uint32_t *pages; /* the slot of every page from position 0 to the last row */
    lks_span_state state;  /* only for a model with rings */
} lks_span;

/* One forward pass, all in host memory. Nothing in `path` may change a bit. */
typedef struct {
    const uint32_t *tokens;
    uint32_t n_rows; /* 0: only take more outputs from the rows of the last step */
    const lks_span *spans;
    uint32_t n_spans;
    const uint32_t *output_rows;
    const lks_sampler *samplers;
    uint32_t n_outputs;
    const lks_adjustment *adjustments;
    uint32_t n_adjustments;
    const uint32_t *masks; /* lks_mask_words each */
    uint32_t n_masks;
    bool is_draft; /* it has the shape of lks_limits.draft */
    bool is_block; /* attention is not causal within a span: each row sees up to the span's last */
    /* Without outputs, `run` may return while the pass still runs. Later runs and copies wait for it, and
     * report its fault. */
    bool may_finish_late;
    struct {
        uint32_t threads; /* 0 is all */
        bool no_graphs;
        bool plain; /* the code for the oldest supported hardware: no AVX2, no wgmma */
        bool no_avx512;
    } path;
} lks_step;

/* A page in the device's own memory, and its place in the host's. */
typedef struct {
    uint32_t slot;
    bool is_checkpoint; /* and not a page */
    bool is_pinned;     /* all of `host` lies in the range of one call of `pin` */
    void *host;
} lks_page_move;

typedef struct {
    size_t seat_bytes;
    uint32_t n_seats;
    void *arena; /* these three are to checkpoints what the arguments of attach_pages are to pages */
    size_t checkpoint_bytes;
    uint32_t n_checkpoints;
} lks_state_room;

/* y = [W0 x, W1 x, ...] + bias, side by side in each row, where x is the device's operand. */
typedef struct {
    const lks_matrix *parts[LKS_MAX_MATMUL_PARTS]; /* equal cols; types may differ */
    uint32_t n_parts;
    const float *bias; /* as wide as y, or NULL */
    bool accumulate;   /* y += instead of y = */
    /* Part i takes only columns [i * cols, (i + 1) * cols) of x, and cols is a multiple of 128. */
    bool is_grouped;
} lks_matmul;

typedef struct {
    const float *qkv;             /* rows of [n_heads + 2 * n_kv_heads][head_dim] */
    const float *q_norm, *k_norm; /* RMS norm weights [head_dim], applied before RoPE, or NULL */
    float norm_eps;
    float score_scale;
    uint32_t window;     /* a row sees itself and the window - 1 keys before it; 0 is no limit */
    size_t layer_offset; /* in bytes, within a page */
    uint32_t n_unturned; /* the last elements of a head, which RoPE leaves alone; even */
    bool is_gated;       /* in qkv a head of gates follows each query; their sigmoids multiply its result */
} lks_attention;

/* Issues a step's operations. For equal (n_rows, n_outputs, is_draft, is_block) it must issue the same ones
 * with the same arguments, because a back end may replay a recording instead of calling it. */
typedef void (*lks_pass)(void *model, const lks_step *step);

typedef struct lks_backend {
    const char *name; /* "cpu", "cuda" or "hip" */
    /* NULL where there is one arithmetic. Use lks_backend_for. */
    const struct lks_backend *(*in_math)(const char *math, uint32_t index);

    /* threads of 0 picks a default, which n_sharing processes divide among them. *out is NULL on failure. */
    bool (*open)(lks_device **out, uint32_t index, uint32_t threads, uint32_t n_sharing, lks_fault *fault);
    void (*close)(lks_device *device); /* Frees all that the device allocated. Accepts NULL. */
    void (*describe)(lks_device *device, lks_device_info *info);

    /* Sizes, so that a model too large can be refused before any of it is read. */
    size_t (*matrix_bytes)(lks_type type, uint32_t rows, uint32_t cols);
    size_t (*bank_bytes)(lks_type type, uint32_t n_experts, uint32_t rows, uint32_t cols);
    size_t (*scratch_bytes)(const lks_limits *limits);

    bool (*reserve)(lks_device *device, const lks_limits *limits, lks_fault *fault); /* once */
    /* Copies `count` floats from `initial` in host memory, if it is not NULL. */
    float *(*floats)(lks_device *device, size_t count, const float *initial, lks_fault *fault);
    lks_matrix *(*matrix)(lks_device *device, lks_type type, uint32_t rows, uint32_t cols, lks_fault *fault);
    /* Optional, as a pair: for a matrix that `embed` reads, where `matrix` would round its rows. Only a tied
     * one can be multiplied. */
    size_t (*table_bytes)(lks_type type, uint32_t rows, uint32_t cols, bool is_tied);
    lks_matrix *(*table)(lks_device *device, lks_type type, uint32_t rows, uint32_t cols, bool is_tied,
                         lks_fault *fault);
    /* Takes rows in the file's layout from host memory. first_row is a multiple of LKS_MATRIX_ROW_STEP, and
     * so is n_rows unless they are the last. */
    bool (*write_rows)(lks_device *device, lks_matrix *matrix, uint32_t first_row, uint32_t n_rows,
                       const void *rows, lks_fault *fault);
    /* Optional: host memory from which rows are written at the rate of the bus. It may give NULL. */
    void *(*lend_memory)(size_t bytes);
    void (*take_back)(void *memory);
    lks_bank *(*bank)(lks_device *device, lks_type type, uint32_t n_experts, uint32_t rows, uint32_t cols,
                      lks_fault *fault);
    /* Takes any rows, likewise. They are numbered through all the experts. */
    bool (*write_bank_rows)(lks_device *device, lks_bank *bank, size_t first_row, size_t n_rows,
                            const void *rows, lks_fault *fault);

    /* Called once. With own_memory the device allocates n_slots pages and ignores `arena`; without, slot s
     * is at arena + s * page_bytes. */
    bool (*attach_pages)(lks_device *device, void *arena, size_t page_bytes, uint32_t n_slots,
                         lks_fault *fault);
    /* Called once, after attach_pages, for a model with rings. Seats are always the device's own. */
    bool (*attach_state)(lks_device *device, const lks_state_room *room, lks_fault *fault);
    /* Only with own_memory. Returns when every page is copied. One other thread may call it while steps run,
     * if neither writes a slot that the other uses. */
    bool (*copy_pages)(lks_device *device, const lks_page_move *moves, uint32_t n_moves, bool to_host,
                       lks_fault *fault);
    /* With own_memory or needs_pins. Lets the device reach host memory directly, until it is closed. Ranges
     * are whole pages of the system, do not overlap, and cut no slot. One other thread may call it; a failure
     * harms nothing. */
    bool (*pin)(lks_device *device, void *host, size_t bytes, lks_fault *fault);

    /* Runs the pass and waits for it. samples, in host memory, gets n_outputs entries. */
    bool (*run)(lks_device *device, const lks_step *step, lks_pass pass, void *model, lks_sample *samples,
                lks_fault *fault);
    /* Between runs. `host` is not in a range given to `pin`. */
    bool (*read_floats)(lks_device *device, float *host, const float *source, size_t count, lks_fault *fault);
    bool (*write_floats)(lks_device *device, float *target, const float *host, size_t count,
                         lks_fault *fault);

    /* The operations, valid only inside a pass; `run` reports their faults. The device holds one operand,
     * the input of the next matmul, in the form that its arithmetic needs. */
    void (*embed)(lks_device *device, float *y, const lks_matrix *table);
    /* Sets the rotation that `attention` applies. frequencies is [head_dim / 2]. */
    void (*rope)(lks_device *device, const float *frequencies, float gain);
    /* operand = rms_norm(x) * weight, for the chosen rows of x. Later matmuls have that many rows. */
    void (*rms_norm)(lks_device *device, const float *x, const float *weight, uint32_t dim, float eps,
                     lks_row_set rows);
    /* operand = silu(gate) * up, from rows of [2][dim]. */
    void (*swiglu)(lks_device *device, const float *gate_up, uint32_t dim);
    /* As rms_norm of all rows, and as swiglu with lks_clamped_swiglu, from within wider rows. */
    void (*rms_norm_columns)(lks_device *device, lks_columns x, const float *weight, uint32_t dim, float eps);
    void (*swiglu_columns)(lks_device *device, lks_columns gate_up, uint32_t dim, float limit);
    /* operand = silu(gate) * up * sigmoid(logit), from columns that are [2][dim] and then one logit. */
    void (*weighted_swiglu)(lks_device *device, lks_columns gate_up, uint32_t dim);
    /* Stores the rows' K and V in their pages; operand = causal attention, [n_heads][head_dim]. */
    void (*attention)(lks_device *device, const lks_attention *attention);
    /* Only stores K and V, as `attention` would. qkv has no queries: rows of [2 * n_kv_heads][head_dim]. */
    void (*store_kv)(lks_device *device, const lks_attention *attention);
    /* operand = x, from rows of [dim]. */
    void (*take_rows)(lks_device *device, const float *x, uint32_t dim);
    /* Copies `dim` floats of every row. The strides are in floats. */
    void (*copy_rows)(lks_device *device, float *y, uint32_t y_stride, const float *x, uint32_t x_stride,
                      uint32_t dim);
    void (*matmul)(lks_device *device, float *y, const lks_matmul *matmul);
    /* Samples every output from logits [n_outputs][vocab], which it leaves as they are. */
    void (*sample)(lks_device *device, const float *logits);

    /* Chooses every row's experts, and runs them on the operand, which stays as it is. */
    void (*experts)(lks_device *device, float *y, const lks_router *router, const lks_experts *experts);
    /* The same in three parts, with the same bits, in a step with no_graphs. No other operation may come
     * between them. `route` waits for the choice, and returns it in host memory as [rows][n_chosen], or NULL
     * after a fault. A row gets nonsense if one of its experts is in no wave. */
    const uint32_t *(*route)(lks_device *device, const lks_router *router, const lks_loose_experts *experts);
    lks_ticket (*run_wave)(lks_device *device, const lks_router *router, const lks_loose_experts *experts,
                           const lks_wave *wave, lks_ticket after_send);
    void (*add_picks)(lks_device *device, float *y, const lks_router *router,
                      const lks_loose_experts *experts);
    /* Only with own_memory, and between runs too. Sends are copies to the device that run in order, beside
     * the pass. `host` may change once the send has been awaited. */
    lks_ticket (*send)(lks_device *device, void *target, const void *host, size_t bytes,
                       lks_ticket after_wave);
    void (*await_send)(lks_device *device, lks_ticket send);

    /* Finds each row's gates. operand = rms_norm(the sum of pre[j] * stream j) * norm. */
    void (*collapse_streams)(lks_device *device, const float *streams, const lks_mixer *mixer);
    /* stream k = post[k] * y + the sum of carry[j][k] * stream j, with the gates of the last collapse. */
    void (*expand_streams)(lks_device *device, float *streams, const float *y, uint32_t dim);
    void (*average_streams)(lks_device *device, float *y, uint32_t y_stride, const float *streams,
                            uint32_t dim);

    /* Runs up to LKS_MAX_RINGS compressors. */
    void (*compress)(lks_device *device, const lks_latent_form *form, const lks_compressor *compressors,
                     uint32_t count);
    void (*choose_rows)(lks_device *device, const lks_latent_form *form, const lks_indexer *indexer);
    /* operand = attention, [n_heads][dim]. */
    void (*attend_latent)(lks_device *device, const lks_latent_form *form,
                          const lks_latent_attention *attention);
    /* operand = Gated DeltaNet, [n_heads][value_dim]. It keeps its own part of seats and checkpoints. */
    void (*recur)(lks_device *device, const lks_recurrence *recurrence);
    /* y = the ring's row at each row's position - 1, or zeros at position 0. Its rows are f32. */
    void (*previous_rows)(lks_device *device, float *y, const lks_ring *ring);
    /* After all that reads these rings, up to LKS_MAX_RINGS: writes the checkpoints that spans save, and
     * brings their seats up to date, with what they restore too. */
    void (*keep_rows)(lks_device *device, const lks_ring *rings, uint32_t count);
} lks_backend;

/* The back end that this program was linked with: each worker has exactly one. */
const lks_backend *lks_backend_get(void);

/* Its functions for that arithmetic on that device. With "", or one that the device lacks, its default's. */
static inline const lks_backend *lks_backend_for(const char *math, uint32_t index) {
    const lks_backend *backend = lks_backend_get();
    return backend->in_math ? backend->in_math(math, index) : backend;
}

#ifdef __cplusplus
}
#endif
#endif
