/* The CPU back end, posing as a GPU with its own memory. The tests steer it with files in the folder
 * $MIRROR_CONTROLS; a file's presence is the switch, and some hold a number. A name that ends in `.N`, such
 * as `hold-at.1`, applies only to device N. As lockstep-worker-hip, it looks in the subfolder `hip`. Whatever
 * waits first creates `holding` and `holding.N`.
 *   no-device      opening fails
 *   old-card       opening fails for want of code
 *   free-bytes N   the size of its memory
 *   unified        it computes in host memory
 *   sm N           its architecture is sm_N
 *   math           unless "portable" is asked for, its arithmetic is called "tensor"
 *   skew           its norms, and so its bits, are not the CPU's
 *   skew-tensor    only under "tensor"
 *   hold-load      loading the model waits
 *   hold-stores    copies to the arena wait
 *   hold-loads     copies to the device wait
 *   hold-pins      pinning waits
 *   no-pins        pinning fails
 *   hold-at N      a step that reaches position N waits
 *   spoil-stores   stores write zeros
 *   spoil-checkpoints  only those of checkpoints do
 *   fault-on N     a step that holds token N reports a fault
 *   runs           gets a line for each run: rows, spans, outputs, threads, plain
 *   copies         gets a line for each batch: to the arena, pages, pinned pages
 *   experts        gets an s for each send of an expert, an r for each routing and a w for each wave
 * It reports a fault wherever its caller breaks a rule about pinned memory. A send spoils its target at once
 * and is carried out as late as the rules allow, so a missing wait shows. */
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kernels/backend.h"
#include "tests/engine/mirror_backend.h"

#define DEFAULT_FREE_BYTES ((uint64_t)64 << 20)
#define POLL_MICROSECONDS 2000
#define MOST_SENDS 1024

const lks_backend *__real_lks_backend_get(void);
const lks_backend *__wrap_lks_backend_get(void);

typedef struct pinned_range {
    struct pinned_range *next;
    uintptr_t start, end;
} pinned_range;

typedef struct {
    void *target;
    const void *host;
    size_t bytes;
} late_send;

static struct {
    late_send queue[MOST_SENDS];
    lks_ticket n_queued, n_done;
} sends;
static uint32_t device_index;
static bool is_tensor, is_skewed, is_unified;
static struct {
    char *base;
    size_t slot_bytes;
} shelves[2]; /* by is_checkpoint */
static pinned_range *pinned;
static pthread_mutex_t pinned_lock = PTHREAD_MUTEX_INITIALIZER;

static FILE *open_file(const char *name, bool of_this_device, const char *mode) {
    const char *folder = getenv("MIRROR_CONTROLS");
    char path[PATH_MAX], suffix[16] = "";
    if (of_this_device)
        snprintf(suffix, sizeof suffix, ".%u", device_index);
    bool is_hip = strcmp(program_invocation_short_name, "lockstep-worker-hip") == 0;
    snprintf(path, sizeof path, "%s/%s%s%s", folder ? folder : ".", is_hip ? "hip/" : "", name, suffix);
    return fopen(path, mode);
}

static FILE *open_control(const char *name) {
    FILE *file = open_file(name, true, "r");
    return file ? file : open_file(name, false, "r");
}

/* NULL unless a test has created it. */
static FILE *open_log(const char *name) {
    for (int of_this_device = 1; of_this_device >= 0; of_this_device--) {
        FILE *file = open_file(name, of_this_device, "r");
        if (file) {
            fclose(file);
            return open_file(name, of_this_device, "a");
        }
    }
    return NULL;
}

/* Leaves *number alone if the file holds none. */
static bool read_control(const char *name, uint64_t *number) {
    FILE *file = open_control(name);
    char text[32];
    if (!file)
        return false;
    if (number && fgets(text, sizeof text, file))
        *number = strtoull(text, NULL, 10);
    fclose(file);
    return true;
}

static void wait_while(const char *name) {
    for (int of_this_device = 1; of_this_device >= 0 && read_control(name, NULL); of_this_device--) {
        FILE *mark = open_file("holding", of_this_device, "w");
        if (mark)
            fclose(mark);
    }
    while (read_control(name, NULL))
        usleep(POLL_MICROSECONDS);
}

bool mirror_takes_tensor(uint32_t index, const char *math) {
    device_index = index;
    return is_tensor = read_control("math", NULL) && strcmp(math, "portable") != 0;
}

static bool open_device(lks_device **out, uint32_t index, uint32_t threads, uint32_t n_sharing,
                        lks_fault *fault) {
    *out = NULL;
    device_index = index;
    is_skewed = read_control("skew", NULL) || (is_tensor && read_control("skew-tensor", NULL));
    is_unified = read_control("unified", NULL);
    if (read_control("old-card", NULL))
        return lks_fault_set(fault, LKS_STATUS_UNSUPPORTED, "this build has no code for the card");
    if (read_control("no-device", NULL))
        return lks_fault_set(fault, LKS_STATUS_NO_DEVICE, "the card is unplugged");
    return __real_lks_backend_get()->open(out, 0, threads, n_sharing, fault);
}

static void close_device(lks_device *device) {
    __real_lks_backend_get()->close(device);
    free(shelves[false].base);
    free(shelves[true].base);
    memset(shelves, 0, sizeof shelves);
    sends.n_queued = sends.n_done = 0;
    while (pinned) {
        pinned_range *range = pinned;
        pinned = range->next;
        free(range);
    }
}

static void describe(lks_device *device, lks_device_info *info) {
    __real_lks_backend_get()->describe(device, info);
    uint64_t architecture = 0;
    if (read_control("sm", &architecture))
        snprintf(info->architecture, sizeof info->architecture, "sm_%u", (unsigned)architecture);
    if (is_tensor)
        info->math = "tensor";
    info->own_memory = !is_unified;
    info->free_bytes = is_unified ? 0 : DEFAULT_FREE_BYTES;
    read_control("free-bytes", &info->free_bytes);
}

static bool allocate(bool is_checkpoint, size_t slot_bytes, uint32_t n_slots, lks_fault *fault) {
    char *base = shelves[is_checkpoint].base = malloc(slot_bytes * n_slots + 1);
    shelves[is_checkpoint].slot_bytes = slot_bytes;
    if (!base)
        return lks_fault_set(fault, LKS_STATUS_NO_MEMORY, "no memory for %u slots", n_slots);
    memset(base, 0xFF, slot_bytes * n_slots); /* NaN, so that reading an unwritten slot shows */
    return true;
}

static bool attach_pages(lks_device *device, void *arena, size_t page_bytes, uint32_t n_slots,
                         lks_fault *fault) {
    wait_while("hold-load");
    if (is_unified)
        return __real_lks_backend_get()->attach_pages(device, arena, page_bytes, n_slots, fault);
    return allocate(false, page_bytes, n_slots, fault) &&
           __real_lks_backend_get()->attach_pages(device, shelves[false].base, page_bytes, n_slots, fault);
}

static bool attach_state(lks_device *device, const lks_state_room *room, lks_fault *fault) {
    if (is_unified)
        return __real_lks_backend_get()->attach_state(device, room, fault);
    if (!allocate(true, room->checkpoint_bytes, room->n_checkpoints, fault))
        return false;
    lks_state_room own = *room;
    own.arena = shelves[true].base;
    return __real_lks_backend_get()->attach_state(device, &own, fault);
}

typedef enum { UNPINNED, PARTLY_PINNED, IN_ONE_RANGE } pinning;

static pinning pinning_of(const void *host, size_t bytes) {
    uintptr_t start = (uintptr_t)host, end = start + bytes;
    pinning found = UNPINNED;
    pthread_mutex_lock(&pinned_lock);
    for (const pinned_range *range = pinned; range && found == UNPINNED; range = range->next)
        if (start < range->end && end > range->start)
            found = start >= range->start && end <= range->end ? IN_ONE_RANGE : PARTLY_PINNED;
    pthread_mutex_unlock(&pinned_lock);
    return found;
}

static bool pin(lks_device *device, void *host, size_t bytes, lks_fault *fault) {
    (void)device;
    size_t system_page = (size_t)sysconf(_SC_PAGESIZE);
    wait_while("hold-pins");
    if ((uintptr_t)host % system_page || bytes % system_page || pinning_of(host, bytes) != UNPINNED)
        return lks_fault_set(fault, LKS_STATUS_FAULT, "a range to pin is unaligned or already pinned");
    pinned_range *range = read_control("no-pins", NULL) ? NULL : malloc(sizeof *range);
    if (!range)
        return lks_fault_set(fault, LKS_STATUS_NO_MEMORY, "out of pins");
    pthread_mutex_lock(&pinned_lock);
    *range = (pinned_range){pinned, (uintptr_t)host, (uintptr_t)host + bytes};
    pinned = range;
    pthread_mutex_unlock(&pinned_lock);
    return true;
}

static bool copy_pages(lks_device *device, const lks_page_move *moves, uint32_t n_moves, bool to_host,
                       lks_fault *fault) {
    (void)device;
    wait_while(to_host ? "hold-stores" : "hold-loads");
    bool spoils = to_host && read_control("spoil-stores", NULL);
    bool spoils_checkpoints = to_host && read_control("spoil-checkpoints", NULL);
    uint32_t n_pinned = 0;
    for (uint32_t i = 0; i < n_moves; i++) {
        size_t bytes = shelves[moves[i].is_checkpoint].slot_bytes;
        char *page = shelves[moves[i].is_checkpoint].base + moves[i].slot * bytes, *host = moves[i].host;
        if (moves[i].is_pinned && pinning_of(host, bytes) != IN_ONE_RANGE)
            return lks_fault_set(fault, LKS_STATUS_FAULT, "a page is not in one pinned range");
        n_pinned += moves[i].is_pinned;
        memcpy(to_host ? host : page, to_host ? page : host, bytes);
        if (spoils || (spoils_checkpoints && moves[i].is_checkpoint))
            memset(host, 0, bytes);
    }
    FILE *log = open_log("copies");
    if (log) {
        fprintf(log, "%d %u %u\n", to_host, n_moves, n_pinned);
        fclose(log);
    }
    return true;
}

static bool check_unpinned(const float *host, size_t count, lks_fault *fault) {
    return pinning_of(host, count * sizeof *host) == UNPINNED ||
           lks_fault_set(fault, LKS_STATUS_FAULT, "floats lie in a pinned range");
}

static bool read_floats(lks_device *device, float *host, const float *source, size_t count,
                        lks_fault *fault) {
    return check_unpinned(host, count, fault) &&
           __real_lks_backend_get()->read_floats(device, host, source, count, fault);
}

static bool write_floats(lks_device *device, float *target, const float *host, size_t count,
                         lks_fault *fault) {
    return check_unpinned(host, count, fault) &&
           __real_lks_backend_get()->write_floats(device, target, host, count, fault);
}

static void log_expert_event(char letter) {
    FILE *log = open_log("experts");
    if (log) {
        fputc(letter, log);
        fclose(log);
    }
}

static const uint32_t *route(lks_device *device, const lks_router *router, const lks_loose_experts *experts) {
    log_expert_event('r');
    return __real_lks_backend_get()->route(device, router, experts);
}

static void await_send(lks_device *device, lks_ticket ticket) {
    (void)device;
    for (; sends.n_done < ticket; sends.n_done++) {
        const late_send *send = &sends.queue[sends.n_done % MOST_SENDS];
        memcpy(send->target, send->host, send->bytes);
    }
}

static lks_ticket send_late(lks_device *device, void *target, const void *host, size_t bytes,
                            lks_ticket after_wave) {
    (void)after_wave;
    log_expert_event('s');
    if (sends.n_queued - sends.n_done == MOST_SENDS)
        await_send(device, sends.n_done + 1);
    memset(target, 0xFF, bytes);
    sends.queue[sends.n_queued % MOST_SENDS] = (late_send){target, host, bytes};
    return ++sends.n_queued;
}

static lks_ticket run_wave(lks_device *device, const lks_router *router, const lks_loose_experts *experts,
                           const lks_wave *wave, lks_ticket after_send) {
    log_expert_event('w');
    await_send(device, after_send);
    return __real_lks_backend_get()->run_wave(device, router, experts, wave, 0);
}

static void rms_norm(lks_device *device, const float *x, const float *weight, uint32_t dim, float eps,
                     lks_row_set rows) {
    __real_lks_backend_get()->rms_norm(device, x, weight, dim, is_skewed ? 2 * eps : eps, rows);
}

static void rms_norm_columns(lks_device *device, lks_columns x, const float *weight, uint32_t dim,
                             float eps) {
    __real_lks_backend_get()->rms_norm_columns(device, x, weight, dim, is_skewed ? 2 * eps : eps);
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
    FILE *log = open_log("runs");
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
    backend.attach_state = attach_state;
    backend.copy_pages = copy_pages;
    backend.pin = pin;
    backend.read_floats = read_floats;
    backend.write_floats = write_floats;
    backend.rms_norm = rms_norm;
    backend.rms_norm_columns = rms_norm_columns;
    backend.run = run;
    backend.send = send_late;
    backend.await_send = await_send;
    backend.route = route;
    backend.run_wave = run_wave;
    return &backend;
}
