#include "daemon/workers/search.h"

#include <glob.h>
#include <stdlib.h>

#include "proto/paths.h"

#define MOST_CARDS 8 /* of one kind */

static lks_worker_option first_of(const char *backend) {
    lks_worker_option worker = {.roles = LKS_ALL_ROLES};
    snprintf(worker.backend, sizeof worker.backend, "%s", backend);
    return worker;
}

lks_worker_option lks_search_next(lks_device_search *search) {
    char program[LKS_PATH_BYTES];
    search->index = 0;
    while (search->n_tried < LKS_GPU_KINDS) {
        lks_worker_option gpu = first_of(lks_gpu_kinds[search->n_tried++].backend);
        if (lks_worker_program(gpu.backend, program, NULL))
            return gpu;
    }
    return first_of("cpu");
}

static bool has_card(const lks_gpu_kind *kind) {
    glob_t vendors = {0};
    bool is_found = false;
    glob("/sys/bus/pci/devices/*/vendor", GLOB_NOSORT, NULL, &vendors);
    for (size_t i = 0; !is_found && i < vendors.gl_pathc; i++) {
        char vendor[8];
        FILE *file = fopen(vendors.gl_pathv[i], "re");
        if (!file)
            continue;
        is_found = fgets(vendor, sizeof vendor, file) && strtoul(vendor, NULL, 16) == kind->pci_vendor;
        fclose(file);
    }
    globfree(&vendors);
    return is_found;
}

/* One build may hold every worker, so a kind of card that the machine lacks is nothing to warn of. */
lks_worker_option lks_search_pass_over(lks_device_search *search, const lks_error *cause) {
    const lks_gpu_kind *kind = &lks_gpu_kinds[search->n_tried - 1];
    lks_error *reasons = &search->reasons;
    lks_error_set(reasons, LKS_ENODEVICE, "%s%s%s:%u cannot be used: %s", reasons->text,
                  reasons->text[0] ? "; and " : "", kind->backend, search->index, cause->text);
    search->has_card |= has_card(kind);
    lks_worker_option next = first_of(kind->backend);
    /* An integrated GPU that the build does not know must not hide the card beside it. */
    if (cause->code == LKS_EUNSUPPORTED && search->index + 1 < MOST_CARDS)
        next.index = ++search->index;
    else
        next = lks_search_next(search);
    if (lks_is_gpu(&next))
        lks_log(search->has_card ? LKS_LOG_WARN : LKS_LOG_DEBUG, "trying %s, because %s",
                lks_device_as_text(&next).text, reasons->text);
    else
        lks_log(search->has_card ? LKS_LOG_WARN : LKS_LOG_INFO, "running on the CPU, because %s",
                reasons->text);
    return next;
}
