/* Tests whichever back end it is linked with. An argument picks tests by a pattern such as "*top_p*". A
 * second, `large` or `small`, overrides the sizes, which are large on a GPU. */
#include <stdio.h>

#include "tests/kernels/rig.h"

#define EXIT_SKIPPED 77

int main(int argc, char **argv) {
    const lks_backend *backend = lks_backend_get();
    lks_device *device = NULL;
    lks_fault fault;
    if (!backend->open(&device, 0, 0, 1, &fault)) {
        bool missing = fault.status == LKS_STATUS_NO_DEVICE;
        printf("%s: %s\n", missing ? "skipped" : "failed", fault.text);
        return missing ? EXIT_SKIPPED : EXIT_FAILURE;
    }
    lks_device_info info;
    backend->describe(device, &info);
    backend->close(device);
    printf("%s (%s), %s arithmetic\n", info.name, info.architecture, info.math);
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    rig_is_large = argc > 2 ? strcmp(argv[2], "large") == 0 : strcmp(backend->name, "cpu") != 0;
    int failures = run_row_tests();
    failures += run_matmul_tests();
    failures += run_attention_tests();
    failures += run_draft_row_tests();
    failures += run_draft_attention_tests();
    failures += run_copy_tests();
    failures += run_sample_tests();
    failures += run_column_tests();
    failures += run_stream_tests();
    failures += run_routing_tests();
    failures += run_expert_tests();
    failures += run_rounding_tests();
    failures += run_ring_tests();
    failures += run_latent_tests();
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
