/* Copies between host and device: pages, pinned or not, and the rows that one layer range hands to the next.
 */
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/kernels/rig.h"

#define N_SLOTS 12
#define SLAB_SLOTS 4
/* The host's pages have more layers than the device's, before and after them. */
#define HOST_PAGE_BYTES ((size_t)1 << 20)
#define PAGE_BYTES (HOST_PAGE_BYTES / 2 + 2048)
#define LAYERS_OFFSET 6144
#define ARENA_BYTES (N_SLOTS * HOST_PAGE_BYTES)
#define DIM 96
#define MAX_ROWS 70

typedef struct {
    test_rig rig;
    uint8_t *arena, *original;
    uint32_t n_pinned;
    lks_fault fault;
    bool ok;
} copier;

static void open_copier(copier *c) {
    *c = (copier){.ok = true};
    rig_open(&c->rig, (lks_limits){MAX_ROWS, .max_cols = DIM});
    if (!c->rig.info.own_memory) {
        rig_close(&c->rig);
        skip();
    }
    rig_attach_poisoned_pages(&c->rig, PAGE_BYTES, N_SLOTS);
    int fd = memfd_create("test-arena", MFD_CLOEXEC);
    require(fd >= 0 && ftruncate(fd, ARENA_BYTES) == 0, "cannot create an arena");
    c->arena = mmap(NULL, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    require(c->arena != MAP_FAILED, "cannot map an arena");
    c->original = (uint8_t *)rig_randoms(&c->rig, ARENA_BYTES / sizeof(float), 0, 1);
}

static void close_copier(copier *c) {
    rig_close(&c->rig);
    munmap(c->arena, ARENA_BYTES);
}

static bool pin_slab(copier *c) {
    uint8_t *slab = c->arena + c->n_pinned * HOST_PAGE_BYTES;
    c->n_pinned += SLAB_SLOTS;
    return c->rig.backend->pin(c->rig.device, slab, SLAB_SLOTS * HOST_PAGE_BYTES, &c->fault);
}

/* One batch, in an order that mixes the slabs. Device slot i pairs with host slot 5 i + shift. */
static bool copy_all(copier *c, uint32_t shift, bool to_host) {
    lks_page_move moves[N_SLOTS];
    for (uint32_t i = 0; i < N_SLOTS; i++) {
        uint32_t slot = (5 * i + shift) % N_SLOTS;
        moves[i] = (lks_page_move){.slot = i,
                                   .is_pinned = slot < c->n_pinned,
                                   .host = c->arena + slot * HOST_PAGE_BYTES + LAYERS_OFFSET};
    }
    return c->rig.backend->copy_pages(c->rig.device, moves, N_SLOTS, to_host, &c->fault);
}

/* Each page goes to the device and comes back a slot further on, and nothing around it is written. */
static bool make_round_trip(copier *c) {
    memcpy(c->arena, c->original, ARENA_BYTES);
    if (!copy_all(c, 0, false) || !copy_all(c, 1, true))
        return false;
    for (size_t slot = 0; slot < N_SLOTS; slot++) {
        const uint8_t *got = c->arena + slot * HOST_PAGE_BYTES, *was = c->original + slot * HOST_PAGE_BYTES;
        const uint8_t *moved = c->original + (slot + N_SLOTS - 1) % N_SLOTS * HOST_PAGE_BYTES;
        size_t end = LAYERS_OFFSET + PAGE_BYTES;
        if (memcmp(got, was, LAYERS_OFFSET) != 0 ||
            memcmp(got + end, was + end, HOST_PAGE_BYTES - end) != 0 ||
            memcmp(got + LAYERS_OFFSET, moved + LAYERS_OFFSET, PAGE_BYTES) != 0)
            return lks_fault_set(&c->fault, LKS_STATUS_FAULT, "slot %zu is wrong with %u pinned", slot,
                                 c->n_pinned);
    }
    return true;
}

static void *copy_while_pinning(void *context) {
    copier *c = context;
    c->ok = make_round_trip(c);
    while (c->ok && c->n_pinned < N_SLOTS)
        c->ok = pin_slab(c) && make_round_trip(c);
    return NULL;
}

typedef struct {
    const test_rig *rig;
    float *x;
    const float *weight;
    const lks_matrix *identity;
} stage;

static stage make_stage(test_rig *rig) {
    return (stage){rig, rig_upload(rig, NULL, (size_t)MAX_ROWS * DIM),
                   rig_upload(rig, rig_randoms(rig, DIM, 1, 0.5f), DIM), rig_identity(rig, DIM)};
}

static void add_norm(void *model, const lks_step *step) {
    (void)step;
    const stage *s = model;
    s->rig->backend->rms_norm(s->rig->device, s->x, s->weight, DIM, 1e-6f, LKS_ALL_ROWS);
    s->rig->backend->matmul(s->rig->device, s->x,
                            &(lks_matmul){{s->identity}, .n_parts = 1, .accumulate = true});
}

static const float *run_stage(test_rig *rig, stage *s, const float *rows, uint32_t n_rows) {
    size_t count = (size_t)n_rows * DIM;
    rig_write(rig, s->x, rows, count);
    expect_same_bits(rig_download(rig, s->x, count), rows, count, "rows as written");
    rig_run(rig, (lks_step){.n_rows = n_rows}, add_norm, s, NULL);
    return rig_download(rig, s->x, count);
}

/* From its second run on, a shape is replayed, and must still see the rows written just before. */
static void expect_replays_to_see_new_rows(test_rig *rig) {
    static const uint32_t row_counts[] = {1, 9, 40, MAX_ROWS};
    stage s = make_stage(rig);
    for (size_t i = 0; i < 4 * COUNT(row_counts); i++) {
        uint32_t n_rows = row_counts[i / 4];
        const float *rows = rig_randoms(rig, (size_t)n_rows * DIM, 0, 3);
        rig->path.graphs = true;
        const float *got = run_stage(rig, &s, rows, n_rows);
        rig->path.graphs = false;
        expect_same_bits(got, run_stage(rig, &s, rows, n_rows), (size_t)n_rows * DIM, "a replayed stage");
        require(lks_f32_bits(got[0]) != lks_f32_bits(rows[0]), "the stage did nothing");
    }
}

static void test_sweep_of_handoffs(void **state) {
    (void)state;
    test_rig rig;
    rig_open(&rig, (lks_limits){MAX_ROWS, .max_cols = DIM});
    expect_replays_to_see_new_rows(&rig);
    rig_close(&rig);
}

static void test_pages_are_pinned_and_copied_while_steps_run(void **state) {
    (void)state;
    static copier c; /* its thread may outlive a failure */
    pthread_t thread;
    open_copier(&c);
    assert_int_equal(pthread_create(&thread, NULL, copy_while_pinning, &c), 0);
    expect_replays_to_see_new_rows(&c.rig);
    pthread_join(thread, NULL);
    require(c.ok, "%s", c.fault.text);
    close_copier(&c);
}

static void test_a_failure_to_pin_harms_nothing(void **state) {
    (void)state;
    copier c;
    open_copier(&c);
    require(pin_slab(&c), "%s", c.fault.text);
    assert_false(c.rig.backend->pin(c.rig.device, c.arena, SLAB_SLOTS * HOST_PAGE_BYTES, &c.fault));
    require(make_round_trip(&c), "%s", c.fault.text);
    expect_replays_to_see_new_rows(&c.rig);
    close_copier(&c);
}

int run_copy_tests(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_sweep_of_handoffs),
        cmocka_unit_test(test_pages_are_pinned_and_copied_while_steps_run),
        cmocka_unit_test(test_a_failure_to_pin_harms_nothing),
    };
    return cmocka_run_group_tests_name("copies", tests, NULL, NULL);
}
