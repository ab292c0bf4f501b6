/* Tests whichever back end it is linked with. An argument picks tests by a pattern such as "*top_p*". A
 * second, `large` or `small`, overrides the sizes, which are large on a GPU. --math NAME and --device INDEX
 * may come before them. */
#include <stdio.h>

#include "tests/kernels/rig.h"

#define EXIT_SKIPPED 77

int main(int argc, char **argv) {
    for (; argc > 2 && strncmp(argv[1], "--", 2) == 0; argc -= 2, argv += 2) {
        if (strcmp(argv[1], "--math") == 0)
            rig_math = argv[2];
        else if (strcmp(argv[1], "--device") == 0)
            rig_device_index = (uint32_t)strtoul(argv[2], NULL, 10);
        else
            return printf("failed: there is no option %s\n", argv[1]), EXIT_FAILURE;
    }
    const lks_backend *backend = lks_backend_for(rig_math, rig_device_index);
    lks_device *device = NULL;
    lks_fault fault;
    if (!backend->open(&device, rig_device_index, 0, 1, &fault)) {
        bool missing = fault.status == LKS_STATUS_NO_DEVICE;
        printf("%s: %s\n", missing ? "skipped" : "failed", fault.text);
        return missing ? EXIT_SKIPPED : EXIT_FAILURE;
    }
    lks_device_info info;
    backend->describe(device, &info);
    backend->close(device);
    printf("%s (%s), %s arithmetic\n", info.name, info.architecture, info.math);
    if (strcmp(info.architecture, "avx2") == 0)
        printf("skipped: the AVX-512 kernels, which this CPU cannot run\n");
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
    failures += run_recurrence_tests();
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
