/* The CPU back end, posing as a device with its own memory. The tests steer it with files in the folder
 * $MIRROR_CONTROLS; a file's presence is the switch, and some hold a number.
 *   no-device      opening fails
 *   free-bytes N   the size of its memory
 *   hold-load      loading waits
 *   hold-stores    stores wait
 *   hold-at N      a step that reaches position N waits, and creates `holding`
 *   spoil-stores   stores write zeros
 *   fault-on N     a step that holds token N reports a fault
 *   runs           gets a line for each run: rows, spans, outputs, threads, plain */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kernels/backend.h"

#define DEFAULT_FREE_BYTES ((uint64_t)64 << 20)
#define POLL_MICROSECONDS 2000

const lks_backend *__real_lks_backend_get(void);
const lks_backend *__wrap_lks_backend_get(void);

static char *pages;
static size_t bytes_per_page;

static FILE *open_control(const char *name, const char *mode) {
    const char *folder = getenv("MIRROR_CONTROLS");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder ? folder : ".", name);
    return fopen(path, mode);
}

/* Leaves *number alone if the file holds none. */
static bool read_control(const char *name, uint64_t *number) {
    FILE *file = open_control(name, "r");
    char text[32];
    if (!file)
        return false;
    if (number && fgets(text, sizeof text, file))
        *number = strtoull(text, NULL, 10);
    fclose(file);
    return true;
}

static void wait_while(const char *name) {
    FILE *mark = read_control(name, NULL) ? open_control("holding", "w") : NULL;
    if (mark)
        fclose(mark);
    while (read_control(name, NULL))
        usleep(POLL_MICROSECONDS);
}

static bool open_device(lks_device **out, uint32_t index, uint32_t threads, lks_fault *fault) {
    *out = NULL;
    if (read_control("no-device", NULL))
        return lks_fault_set(fault, LKS_STATUS_NO_DEVICE, "the card is unplugged");
    return __real_lks_backend_get()->open(out, index, threads, fault);
}

static void close_device(lks_device *device) {
    __real_lks_backend_get()->close(device);
    free(pages);
}

static void describe(lks_device *device, lks_device_info *info) {
    __real_lks_backend_get()->describe(device, info);
    info->own_memory = true;
    info->free_bytes = DEFAULT_FREE_BYTES;
    read_control("free-bytes", &info->free_bytes);
}

static bool attach_pages(lks_device *device, void *arena, size_t page_bytes, uint32_t n_slots,
                         lks_fault *fault) {
    (void)arena;
    wait_while("hold-load");
    bytes_per_page = page_bytes;
    pages = malloc(page_bytes * n_slots);
    if (!pages)
        return lks_fault_set(fault, LKS_STATUS_NO_MEMORY, "no memory for %u pages", n_slots);
    memset(pages, 0xFF, page_bytes * n_slots); /* NaN, so that reading an unwritten slot shows */
    return __real_lks_backend_get()->attach_pages(device, pages, page_bytes, n_slots, fault);
}

static bool copy_page(lks_device *device, uint32_t slot, void *host_page, bool to_host, lks_fault *fault) {
    (void)device, (void)fault;
    char *page = pages + slot * bytes_per_page;
    if (to_host)
        wait_while("hold-stores");
    memcpy(to_host ? host_page : page, to_host ? page : host_page, bytes_per_page);
    if (to_host && read_control("spoil-stores", NULL))
        memset(host_page, 0, bytes_per_page);
    return true;
}

static bool run(lks_device *device, const lks_step *step, lks_pass pass, void *model, lks_sample *samples,
                lks_fault *fault) {
    uint64_t position = UINT64_MAX, poison = UINT64_MAX;
    read_control("hold-at", &position);
    read_control("fault-on", &poison);
    for (uint32_t i = 0; i < step->n_spans; i++)
        if (step->spans[i].position + step->spans[i].n_rows > position)
            wait_while("hold-at");
    for (uint32_t i = 0; i < step->n_rows; i++)
        if (step->tokens[i] == poison)
            return lks_fault_set(fault, LKS_STATUS_FAULT, "the card caught fire");
    FILE *log = read_control("runs", NULL) ? open_control("runs", "a") : NULL;
    if (log) {
        fprintf(log, "%u %u %u %u %d\n", step->n_rows, step->n_spans, step->n_outputs, step->path.threads,
                step->path.plain);
        fclose(log);
    }
    return __real_lks_backend_get()->run(device, step, pass, model, samples, fault);
}

const lks_backend *__wrap_lks_backend_get(void) {
    static lks_backend backend;
    backend = *__real_lks_backend_get();
    backend.open = open_device;
    backend.close = close_device;
    backend.describe = describe;
    backend.attach_pages = attach_pages;
    backend.copy_page = copy_page;
    backend.run = run;
    return &backend;
}
