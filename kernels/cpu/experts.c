/* A mixture of experts. A pick is one of a row's chosen experts. Picks are sorted by expert, and threads
 * share out strips of the experts that have any, so a step reads each weight once. */
#include "kernels/cpu/device.h"

typedef struct {
    const lks_type_info *info;
    uint32_t rows, cols;
} matrix_form;

typedef struct {
    uint32_t expert;
    const uint8_t *matrices[LKS_EXPERT_MATRICES];
    uint32_t first, count; /* of the sorted picks */
} team;

typedef struct {
    const lks_device *device;
    const lks_router *router;
    matrix_form forms[LKS_EXPERT_MATRICES];
    float limit;
    bool accumulate;
    float *y;
    size_t hidden, ffn;
    team teams[LKS_MAX_EXPERTS];
    uint32_t n_teams;
} mixing;

static bool is_quantized(const matrix_form *form) {
    return form->info->block_weights > 1;
}

/* An operand row as `form` takes it. Gate and up share it if their blocks are equally wide. */
static uint8_t *int8_input(const mixing *job, const matrix_form *form, size_t row) {
    uint8_t *rows = job->device->moe.int8_inputs[form->info->block_weights == LKS_WIDE_BLOCK];
    return rows + row * lks_int8_row_bytes(job->hidden);
}

static uint8_t *int8_activation(const mixing *job, size_t sorted) {
    return job->device->moe.int8_activations + sorted * lks_int8_row_bytes(job->ffn);
}

static float *activation(const mixing *job, size_t sorted) {
    return job->device->moe.activations + sorted * lks_operand_stride(job->ffn);
}

static void round_row(const mixing *job, const matrix_form *form, uint8_t *codes, const float *x) {
    lks_int8_tile tile = lks_int8_row(codes, form->cols);
    job->device->kernels->quantize(&tile, 0, x, form->cols, form->info->block_weights);
}

static void route_rows(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const mixing *job = context;
    const lks_device *device = job->device;
    const lks_router *router = job->router;
    const matrix_form *gate = &job->forms[LKS_GATE], *up = &job->forms[LKS_UP];
    for (size_t row = begin; row < end; row++) {
        const float *fixed =
            router->table ? router->table + (size_t)device->step->tokens[row] * router->n_chosen : NULL;
        device->kernels->route(router, lks_columns_row(router->logits, row), fixed,
                               device->moe.picks + row * router->n_chosen);
        if (is_quantized(gate))
            round_row(job, gate, int8_input(job, gate, row), lks_operand_row(device, row));
        if (is_quantized(up) && up->info->block_weights != gate->info->block_weights)
            round_row(job, up, int8_input(job, up, row), lks_operand_row(device, row));
    }
}

/* Hands the teams their picks, and returns how many those are. */
static uint32_t sort_picks(mixing *job) {
    const lks_moe_scratch *moe = &job->device->moe;
    const uint32_t n_picks = job->device->step->n_rows * job->router->n_chosen;
    team *team_of[LKS_MAX_EXPERTS] = {0};
    uint32_t n_sorted = 0;
    for (team *picks = job->teams; picks < job->teams + job->n_teams; picks++) {
        team_of[picks->expert] = picks;
        picks->first = n_sorted;
        n_sorted += picks->count;
        picks->count = 0;
    }
    for (uint32_t pick = 0; pick < n_picks; pick++) {
        team *picks = team_of[moe->picks[pick].expert];
        if (picks)
            moe->sorted[picks->first + picks->count++] = pick;
    }
    return n_sorted;
}

/* One strip of one expert against up to LKS_TILE_ROWS of its picks. */
typedef struct {
    const team *picks;
    size_t first_output, first, count;
} tile_place;

static void multiply(const mixing *job, size_t matrix, tile_place place, lks_strip_sums *totals) {
    const matrix_form *form = &job->forms[matrix];
    const bool is_down = matrix == LKS_DOWN;
    const lks_device *device = job->device;
    lks_bank_product product;
    product.info = form->info;
    product.row_bytes = lks_row_bytes(form->info->type, form->cols);
    product.weights = place.picks->matrices[matrix] + place.first_output * product.row_bytes;
    product.cols = form->cols;
    product.n_rows = place.count;
    for (size_t i = 0; i < place.count; i++) {
        size_t sorted = place.first + i, row = device->moe.sorted[sorted] / job->router->n_chosen;
        if (is_quantized(form))
            product.x[i] = is_down ? int8_activation(job, sorted) : int8_input(job, form, row);
        else
            product.x[i] = is_down ? activation(job, sorted) : lks_operand_row(device, row);
    }
    memset(totals, 0, place.count * sizeof *totals);
    (is_quantized(form) ? device->kernels->multiply_bank_blocks
                        : device->kernels->multiply_bank_floats)(&product, totals);
}

static void activate_tile(const mixing *job, tile_place place) {
    _Alignas(64) lks_strip_sums gates[LKS_TILE_ROWS], ups[LKS_TILE_ROWS];
    multiply(job, LKS_GATE, place, gates);
    multiply(job, LKS_UP, place, ups);
    for (size_t i = 0; i < place.count; i++)
        job->device->kernels->swiglu(activation(job, place.first + i) + place.first_output, gates[i], ups[i],
                                     LKS_STRIP_ROWS, job->limit);
}

static void project_tile(const mixing *job, tile_place place) {
    const lks_moe_scratch *moe = &job->device->moe;
    _Alignas(64) lks_strip_sums totals[LKS_TILE_ROWS];
    multiply(job, LKS_DOWN, place, totals);
    for (size_t i = 0; i < place.count; i++)
        memcpy(moe->outputs + moe->sorted[place.first + i] * job->hidden + place.first_output, totals[i],
               sizeof totals[i]);
}

typedef struct {
    const mixing *job;
    void (*do_tile)(const mixing *job, tile_place place);
    size_t n_strips; /* of an expert */
} strip_loop;

static void do_strips(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const strip_loop *loop = context;
    for (size_t item = begin; item < end; item++) {
        const team *picks = &loop->job->teams[item / loop->n_strips];
        for (size_t done = 0; done < picks->count; done += LKS_TILE_ROWS)
            loop->do_tile(loop->job,
                          (tile_place){picks, item % loop->n_strips * LKS_STRIP_ROWS, picks->first + done,
                                       lks_min_size(LKS_TILE_ROWS, picks->count - done)});
    }
}

static void for_each_tile(const mixing *job, const matrix_form *form,
                          void (*do_tile)(const mixing *, tile_place)) {
    const uint32_t n_strips = form->rows / LKS_STRIP_ROWS;
    lks_cpu_parallel(job->device, (lks_loop){do_strips, &(strip_loop){job, do_tile, n_strips},
                                             job->n_teams * n_strips, (size_t)4 * form->cols, 0});
}

static void round_activations(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const mixing *job = context;
    for (size_t sorted = begin; sorted < end; sorted++)
        round_row(job, &job->forms[LKS_DOWN], int8_activation(job, sorted), activation(job, sorted));
}

static void add_outputs(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const mixing *job = context;
    const lks_moe_scratch *moe = &job->device->moe;
    const size_t n_chosen = job->router->n_chosen;
    for (size_t row = begin; row < end; row++)
        job->device->kernels->add_picks(job->y + row * job->hidden,
                                        moe->outputs + row * n_chosen * job->hidden,
                                        moe->picks + row * n_chosen, n_chosen, job->hidden, job->accumulate);
}

static bool has_shape(const lks_bank *bank, uint32_t n_experts, uint32_t rows, uint32_t cols) {
    return bank->n_experts == n_experts && bank->rows == rows && bank->cols == cols;
}

static bool check_shapes(lks_device *device, const mixing *job) {
    const lks_expert_limits *room = &device->limits.experts;
    const lks_router *router = job->router;
    const uint32_t n_experts = router->n_experts, hidden = (uint32_t)job->hidden, ffn = (uint32_t)job->ffn;
    if (hidden != device->operand_cols)
        return lks_cpu_fail(device, "experts of %u columns do not fit an operand of %u", hidden,
                            device->operand_cols);
    if (router->n_chosen == 0 || router->n_chosen > n_experts)
        return lks_cpu_fail(device, "cannot choose %u of %u experts", router->n_chosen, n_experts);
    if (n_experts > room->n_experts || router->n_chosen > room->n_chosen || hidden > room->hidden ||
        ffn > room->ffn)
        return lks_cpu_fail(device,
                            "a layer chooses %u of %u experts of %u x %u, with room for %u of %u of %u x %u",
                            router->n_chosen, n_experts, ffn, hidden, room->n_chosen, room->n_experts,
                            room->ffn, room->hidden);
    if (device->operand_rows != device->step->n_rows)
        return lks_cpu_fail(device, "experts need an operand of all %u rows, not %u", device->step->n_rows,
                            device->operand_rows);
    return true;
}

static bool check_table(lks_device *device, const lks_router *router) {
    for (uint32_t row = 0; router->table && row < device->step->n_rows; row++) {
        uint32_t token = device->step->tokens[row];
        if (token >= device->shape.vocab)
            return lks_cpu_fail(device, "token %u is not among the %u of a routing table", token,
                                device->shape.vocab);
        for (size_t slot = 0; slot < router->n_chosen; slot++) {
            float expert = router->table[(size_t)token * router->n_chosen + slot];
            if (!(expert >= 0.0f && expert < (float)router->n_experts))
                return lks_cpu_fail(device, "a routing table gives token %u expert %g of %u", token, expert,
                                    router->n_experts);
        }
    }
    return true;
}

static void describe(mixing *job, const lks_device *device, const lks_router *router,
                     const lks_loose_experts *experts) {
    job->device = device;
    job->router = router;
    job->hidden = experts->hidden;
    job->ffn = experts->ffn;
    job->limit = experts->limit;
    job->accumulate = experts->accumulate;
    job->n_teams = 0;
    for (size_t i = 0; i < LKS_EXPERT_MATRICES; i++)
        job->forms[i] =
            (matrix_form){lks_type_find(experts->types[i]), i == LKS_DOWN ? experts->hidden : experts->ffn,
                          i == LKS_DOWN ? experts->ffn : experts->hidden};
}

static bool route(lks_device *device, const mixing *job) {
    if (lks_cpu_failed(device) || !check_shapes(device, job) || !check_table(device, job->router))
        return false;
    lks_cpu_parallel(device, (lks_loop){route_rows, job, device->step->n_rows,
                                        job->hidden + (size_t)16 * job->router->n_experts, 0});
    return true;
}

static void run_teams(mixing *job) {
    uint32_t n_sorted = sort_picks(job);
    for_each_tile(job, &job->forms[LKS_GATE], activate_tile);
    if (is_quantized(&job->forms[LKS_DOWN]))
        lks_cpu_parallel(job->device, (lks_loop){round_activations, job, n_sorted, job->ffn / 2, 0});
    for_each_tile(job, &job->forms[LKS_DOWN], project_tile);
}

static void add_picks(mixing *job, float *y) {
    job->y = y;
    lks_cpu_parallel(job->device, (lks_loop){add_outputs, job, job->device->step->n_rows,
                                             job->hidden * job->router->n_chosen / 4, 0});
}

void lks_cpu_experts(lks_device *device, float *y, const lks_router *router, const lks_experts *experts) {
    const lks_bank *gate = experts->gate, *up = experts->up, *down = experts->down;
    const uint32_t n_experts = router->n_experts, hidden = device->operand_cols, ffn = gate->rows;
    if (lks_cpu_failed(device) || device->step->n_rows == 0)
        return;
    if (!has_shape(gate, n_experts, ffn, hidden) || !has_shape(up, n_experts, ffn, hidden) ||
        !has_shape(down, n_experts, hidden, ffn)) {
        lks_cpu_fail(device, "the banks are not %u experts of width %u for an operand of %u columns",
                     n_experts, ffn, hidden);
        return;
    }
    mixing job;
    describe(&job, device, router,
             &(lks_loose_experts){{gate->info->type, up->info->type, down->info->type},
                                  {0},
                                  hidden,
                                  ffn,
                                  experts->limit,
                                  experts->accumulate});
    if (!route(device, &job))
        return;
    uint32_t counts[LKS_MAX_EXPERTS] = {0};
    for (uint32_t pick = 0; pick < device->step->n_rows * router->n_chosen; pick++)
        counts[device->moe.picks[pick].expert]++;
    for (uint32_t i = 0; i < n_experts; i++)
        if (counts[i] > 0)
            job.teams[job.n_teams++] =
                (team){i, {gate->experts[i], up->experts[i], down->experts[i]}, 0, counts[i]};
    run_teams(&job);
    add_picks(&job, y);
}

const uint32_t *lks_cpu_route(lks_device *device, const lks_router *router,
                              const lks_loose_experts *experts) {
    mixing job;
    describe(&job, device, router, experts);
    if (!route(device, &job))
        return NULL;
    for (uint32_t pick = 0; pick < device->step->n_rows * router->n_chosen; pick++)
        device->moe.chosen[pick] = device->moe.picks[pick].expert;
    return device->moe.chosen;
}

lks_ticket lks_cpu_run_wave(lks_device *device, const lks_router *router, const lks_loose_experts *experts,
                            const lks_wave *wave, lks_ticket after_send) {
    (void)after_send;
    mixing job;
    describe(&job, device, router, experts);
    for (const lks_wave_member *member = wave->members; member < wave->members + wave->count; member++) {
        team *picks = &job.teams[job.n_teams++];
        *picks = (team){.expert = member->expert, .count = member->n_picks};
        for (size_t i = 0; i < LKS_EXPERT_MATRICES; i++)
            picks->matrices[i] = member->memory + experts->offsets[i];
    }
    run_teams(&job);
    return 0;
}

void lks_cpu_add_picks(lks_device *device, float *y, const lks_router *router,
                       const lks_loose_experts *experts) {
    mixing job;
    describe(&job, device, router, experts);
    add_picks(&job, y);
}
