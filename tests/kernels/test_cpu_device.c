/* What only the CPU back end has: its pool, its thread count, its sizes and its refusals. */
#include <stdatomic.h>
#include <stdio.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "kernels/cpu/host.h"
#include "kernels/cpu/pool.h"
#include "tests/kernels/rig.h"

#define MAX_ITEMS 300
#define POOL_THREADS 16

typedef struct {
    int visits[MAX_ITEMS];
    atomic_int running[POOL_THREADS], misplaced;
    uint32_t threads;
} tally;

static void count_visits(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    tally *counts = *(tally *const *)context;
    if (thread >= counts->threads || atomic_fetch_add(&counts->running[thread], 1) != 0)
        counts->misplaced++;
    for (uint32_t item = begin; item < end; item++)
        counts->visits[item]++;
    if (end % 61 == 0)
        usleep(400); /* long enough for the others to fall asleep */
    counts->running[thread % POOL_THREADS]--;
}

static double cpu_seconds(void) {
    return (double)clock() / CLOCKS_PER_SEC;
}

static void test_an_oversubscribed_pool_runs_each_item_once_and_then_sleeps(void **state) {
    (void)state;
    lks_pool *pool = NULL;
    lks_fault fault;
    assert_true(lks_pool_open(&pool, POOL_THREADS, &fault));
    for (uint32_t round = 0; round < 1500; round++) {
        tally counts = {.threads = round % POOL_THREADS + 1}, *context = &counts;
        uint32_t n_items = round * 7 % MAX_ITEMS;
        lks_pool_run(pool,
                     &(lks_loop){count_visits, &context, n_items, round % 3 ? 100000 : 300, counts.threads});
        for (uint32_t item = 0; item < MAX_ITEMS; item++)
            assert_int_equal(counts.visits[item], item < n_items);
        assert_int_equal(counts.misplaced, 0);
    }
    double before = cpu_seconds();
    usleep(300000);
    assert_true(cpu_seconds() - before < 0.1);
    lks_pool_close(pool);
}

/* Creates the file and its folders under root, or with NULL text removes them. */
static void place_file(const char *root, const char *name, const char *text) {
    char path[256];
    (void)snprintf(path, sizeof path, "%s/%s", root, name);
    if (!text) {
        while (strlen(path) > strlen(root) && remove(path) == 0)
            *strrchr(path, '/') = '\0';
        return;
    }
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "we");
    require(file && fputs(text, file) >= 0 && fclose(file) == 0, "cannot write %s", path);
}

static void test_the_tightest_cgroup_quota_limits_threads(void **state) {
    (void)state;
    static const struct {
        const char *name, *files[3][2];
        uint32_t want;
    } cases[] = {
        {"no cgroups", {{NULL}}, UINT32_MAX},
        {"no limit", {{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/cpu.max", "max 100000\n"}}, UINT32_MAX},
        {"a container", {{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/cpu.max", "250000 100000\n"}}, 2},
        {"half a core", {{"sys/fs/cgroup/cpu.max", "50000 100000\n"}}, 1},
        {"a tighter parent",
         {{"proc/self/cgroup", "0::/a/b\n"},
          {"sys/fs/cgroup/a/cpu.max", "300000 100000\n"},
          {"sys/fs/cgroup/a/b/cpu.max", "800000 100000\n"}},
         3},
        {"version 1, mounted at its own group",
         {{"proc/self/cgroup", "5:cpuset:/x\n4:cpu,cpuacct:/docker/1\n0::/\n"},
          {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n"},
          {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "50000\n"}},
         4},
    };
    char root[] = "/tmp/lks-cgroup-XXXXXX";
    assert_non_null(mkdtemp(root));
    for (size_t c = 0; c < COUNT(cases); c++) {
        for (size_t f = 0; f < 3 && cases[c].files[f][0]; f++)
            place_file(root, cases[c].files[f][0], cases[c].files[f][1]);
        uint32_t got = lks_host_quota(root);
        for (size_t f = 0; f < 3 && cases[c].files[f][0]; f++)
            place_file(root, cases[c].files[f][0], NULL);
        require(got == cases[c].want, "%s: %u cores, not %u", cases[c].name, got, cases[c].want);
    }
    assert_int_equal(rmdir(root), 0);
    assert_in_range(lks_host_cores(), 1, sysconf(_SC_NPROCESSORS_ONLN));
}

static void test_a_matrix_is_at_most_4_percent_larger_than_its_file(void **state) {
    (void)state;
    for (uint32_t id = 0; id < 64; id++) {
        const lks_type_info *info = lks_type_find(id);
        size_t in_file = info && !info->banks_only ? 1024 * lks_row_bytes(info->type, 3072) : 0;
        assert_in_range(lks_backend_get()->matrix_bytes((lks_type)id, 1024, 3072), in_file,
                        in_file + in_file / 25);
    }
}

typedef struct {
    const test_rig *rig;
    const lks_matrix *table;
    float *y;
} small_model;

static void issue(void *model, const lks_step *step) {
    (void)step;
    const small_model *small = model;
    const test_rig *rig = small->rig;
    rig->backend->embed(rig->device, small->y, small->table);
    rig->backend->rope(rig->device, small->y, 1.0f);
    rig->backend->attention(rig->device, &(lks_attention){.qkv = small->y, .score_scale = 1.0f});
}

static void expect_fault(const test_rig *rig, bool ok, const char *words) {
    require(!ok && strstr(rig->fault.text, words), "wanted a fault with \"%s\", got \"%s\"", words,
            ok ? "none" : rig->fault.text);
}

static void test_a_bad_step_is_refused_and_the_device_goes_on(void **state) {
    (void)state;
    test_rig rig;
    rig_open(&rig, (lks_limits){.max_rows = 2});
    small_model model = {&rig, rig_identity(&rig, 6), rig_upload(&rig, NULL, 12)};
    const uint32_t nine = 9;
    const struct {
        lks_step step;
        const char *words;
    } cases[] = {
        {{.n_rows = 3}, "3 rows"},
        {{.n_rows = 1, .tokens = &nine}, "token 9"},
        {{.n_rows = 1, .spans = &(lks_span){1, 0, .pages = &nine}, .n_spans = 1}, "slot 9"},
        {{.n_rows = 2, .spans = &(lks_span){1, 0, .pages = &nine}, .n_spans = 1}, "do not add up"},
        {{.n_rows = 1, .output_rows = &nine, .n_outputs = 1}, "row 9"},
        {{.n_rows = 1, .samplers = &(lks_sampler){.forced = 8}, .n_outputs = 1}, "sampler 0"},
        {{.n_rows = 1, .samplers = &(lks_sampler){.n_adjustments = 1}, .n_outputs = 1}, "sampler 0"},
    };
    for (size_t c = 0; c < COUNT(cases); c++) {
        expect_fault(&rig, rig_try(&rig, cases[c].step, issue, &model, NULL), cases[c].words);
        rig_run(&rig, (lks_step){.n_rows = 2}, issue, &model, NULL);
    }
    rig_close(&rig);
}

static void test_impossible_shapes_are_refused(void **state) {
    (void)state;
    test_rig rig;
    rig_open(&rig, (lks_limits){0});
    const lks_backend *cpu = rig.backend;
    lks_device *other = NULL;
    expect_fault(&rig, cpu->open(&other, 1, 0, 1, &rig.fault), "cpu:1");
    expect_fault(&rig, cpu->open(&other, 0, 5000, 1, &rig.fault), "5000 threads");
    assert_null(other);
    expect_fault(&rig, cpu->matrix(rig.device, LKS_TYPE_Q4_K, 8, 100, &rig.fault), "8 x 100 matrix of Q4_K");
    expect_fault(&rig, cpu->matrix(rig.device, LKS_TYPE_MXFP4, 8, 64, &rig.fault), "matrix of MXFP4");
    expect_fault(&rig, cpu->matrix(rig.device, LKS_TYPE_F32, UINT32_MAX, UINT32_MAX, &rig.fault),
                 "cannot hold");
    expect_fault(&rig, cpu->matrix(rig.device, LKS_TYPE_F32, 1u << 30, 1u << 30, &rig.fault),
                 "cannot allocate");
    expect_fault(&rig, cpu->write_rows(rig.device, rig_identity(&rig, 6), 0, 7, NULL, &rig.fault), "7 rows");
    lks_limits limits = {.vocab = 8, .n_heads = 3, .n_kv_heads = 2, .head_dim = 258};
    expect_fault(&rig, cpu->reserve(rig.device, &limits, &rig.fault), "258 wide");
    limits.head_dim = 64;
    expect_fault(&rig, cpu->reserve(rig.device, &limits, &rig.fault), "3 heads");
    rig_close(&rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_an_oversubscribed_pool_runs_each_item_once_and_then_sleeps),
        cmocka_unit_test(test_the_tightest_cgroup_quota_limits_threads),
        cmocka_unit_test(test_a_matrix_is_at_most_4_percent_larger_than_its_file),
        cmocka_unit_test(test_a_bad_step_is_refused_and_the_device_goes_on),
        cmocka_unit_test(test_impossible_shapes_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
