/* The CPU back end, which computes everything and then replaces what it sampled. The file $SCRIPTS has a line
 * for each script, of three lists of ids that -1 ends: a cue, an anchor and a reply. A sequence that holds
 * the cue, and ends in the anchor and a start of the reply, gets the reply's next token, if its mask allows
 * that. The first script that fits is taken. In a reply, -2 stands for a pause, which lasts while
 * the file $PAUSED exists. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/backend.h"
#include "proto/buffer.h"

#define END_OF_LIST (-1)
#define PAUSE (-2)
#define POLL_MICROSECONDS 5000
#define MOST_SLOTS 16384

const lks_backend *__real_lks_backend_get(void);
const lks_backend *__wrap_lks_backend_get(void);

typedef struct {
    lks_buffer ids;
    size_t count, pause_at;
} list;

/* A cached page keeps its slot, so this knows the tokens that a step no longer brings. It lies in the file
 * $TOKENS, because the arena outlives a worker too. */
static int32_t (*tokens_by_slot)[LKS_KV_PAGE_ROWS];

static int32_t *token_at(const lks_span *span, size_t position) {
    return &tokens_by_slot[span->pages[position / LKS_KV_PAGE_ROWS] % MOST_SLOTS]
                          [position % LKS_KV_PAGE_ROWS];
}

static bool read_list(FILE *file, list *out) {
    lks_buffer_truncate(&out->ids, 0);
    out->count = 0, out->pause_at = SIZE_MAX;
    for (char word[16]; fscanf(file, "%15s", word) == 1;) {
        int32_t id = (int32_t)strtol(word, NULL, 10);
        if (id == END_OF_LIST)
            return true;
        if (id == PAUSE)
            out->pause_at = out->count;
        else
            out->count += lks_buffer_append(&out->ids, &id, sizeof id);
    }
    return false;
}

static bool holds_at(const lks_span *span, size_t position, const list *ids, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (*token_at(span, position + i) != ((const int32_t *)(const void *)ids->ids.data)[i])
            return false;
    return true;
}

static bool holds_cue(const lks_span *span, size_t length, const list *cue) {
    for (size_t position = 0; position + cue->count <= length; position++)
        if (holds_at(span, position, cue, cue->count))
            return true;
    return false;
}

static uint32_t next_in_script(const lks_span *span, size_t length) {
    static list cue, anchor, reply;
    const char *path = getenv("SCRIPTS"), *paused = getenv("PAUSED");
    FILE *file = path ? fopen(path, "re") : NULL;
    uint32_t token = LKS_NO_TOKEN;
    while (file && token == LKS_NO_TOKEN && read_list(file, &cue) && read_list(file, &anchor) &&
           read_list(file, &reply)) {
        for (size_t done = reply.count; done-- > 0 && token == LKS_NO_TOKEN;) {
            if (anchor.count + done > length ||
                !holds_at(span, length - done - anchor.count, &anchor, anchor.count) ||
                !holds_at(span, length - done, &reply, done) || !holds_cue(span, length - done, &cue))
                continue;
            token = ((const uint32_t *)(const void *)reply.ids.data)[done];
            while (done == reply.pause_at && paused && access(paused, F_OK) == 0)
                usleep(POLL_MICROSECONDS);
        }
    }
    if (file)
        fclose(file);
    return token;
}

static size_t vocab;

static bool is_allowed(const lks_step *step, const lks_sampler *sampler, uint32_t token) {
    return token < vocab && sampler->forced == LKS_NO_TOKEN &&
           (!sampler->mask ||
            step->masks[(sampler->mask - 1) * lks_mask_words(vocab) + token / 32] >> token % 32 & 1);
}

static bool run(lks_device *device, const lks_step *step, lks_pass pass, void *model, lks_sample *samples,
                lks_fault *fault) {
    static const lks_span *spans; /* A run without rows goes on with the last one's. */
    if (!__real_lks_backend_get()->run(device, step, pass, model, samples, fault))
        return false;
    spans = step->n_rows > 0 ? step->spans : spans;
    for (uint32_t s = 0, row = 0; spans && s < step->n_spans; s++)
        for (uint32_t i = 0; i < spans[s].n_rows; i++)
            *token_at(&spans[s], spans[s].position + i) = (int32_t)step->tokens[row++];
    for (uint32_t i = 0; spans && step->samplers && i < step->n_outputs; i++) {
        const lks_span *span = spans;
        uint32_t row = step->output_rows[i];
        for (; row >= span->n_rows; span++)
            row -= span->n_rows;
        uint32_t token = next_in_script(span, (size_t)span->position + row + 1);
        if (is_allowed(step, &step->samplers[i], token))
            samples[i].token = token;
    }
    return true;
}

static bool map_tokens(void) {
    const char *path = getenv("TOKENS");
    size_t bytes = MOST_SLOTS * sizeof *tokens_by_slot;
    int fd = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1;
    if (fd < 0)
        return false;
    tokens_by_slot = ftruncate(fd, (off_t)bytes) == 0
                         ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                         : MAP_FAILED;
    close(fd);
    return tokens_by_slot != MAP_FAILED;
}

static bool reserve(lks_device *device, const lks_limits *limits, lks_fault *fault) {
    vocab = limits->vocab;
    if (!map_tokens())
        return lks_fault_set(fault, LKS_STATUS_FAULT, "cannot map the file $TOKENS");
    return __real_lks_backend_get()->reserve(device, limits, fault);
}

const lks_backend *__wrap_lks_backend_get(void) {
    static lks_backend backend;
    backend = *__real_lks_backend_get();
    backend.reserve = reserve;
    backend.run = run;
    return &backend;
}
