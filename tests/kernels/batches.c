#include "tests/kernels/batches.h"

const float *run_whole_batch(const batched_rows *rows) {
    float *results = rig_take(rows->rig, rows->n_rows * rows->width, sizeof *results);
    rows->run(rows->subject, 0, rows->n_rows, results);
    return results;
}

static void check_batch(const batched_rows *rows, const float *whole, uint32_t count, float *results) {
    if (count > rows->n_rows)
        return;
    const uint32_t first = rig_random(rows->rig) % (rows->n_rows - count + 1);
    rows->run(rows->subject, first, count, results);
    expect_same_rows(results, whole + first * rows->width, count, rows->width,
                     rig_text("%u rows from row %u on the %s path, against a step of %u", count, first,
                              rows->rig->path.name, rows->n_rows));
}

void expect_same_in_any_batch(const batched_rows *rows, const float *whole) {
    static const uint32_t counts[] = {1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 127, 128, 129};
    static const uint32_t path_counts[] = {1, 5, 64, 129};
    test_rig *rig = rows->rig;
    const rig_path usual = rig->path;
    float *results = rig_take(rig, rows->n_rows * rows->width, sizeof *results);
    for (size_t i = 0; i < COUNT(counts); i++)
        check_batch(rows, whole, counts[i], results);
    for (size_t p = 0; p < rig_count_paths(rig); p++) {
        rig->path = rig_paths[p];
        for (size_t i = 0; i < COUNT(path_counts) - !rig_is_large; i++)
            for (int repeat = rig->path.graphs && rig->info.has_graphs ? 3 : 1; repeat > 0; repeat--)
                check_batch(rows, whole, path_counts[i], results);
    }
    rig->path = usual;
}
