/* A thread takes one matrix at a time, so that a lone miss already has many requests at the disk. */
#include "worker/experts/readers.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "worker/model/chunk.h"

#define N_THREADS 12
#define MOST_READS 128

typedef struct order {
    struct order *next;
    char *memory;
    uint32_t n_taken, n_done; /* of its matrices */
    lks_finished_read result;
} order;

typedef struct {
    order *first, *last;
    uint32_t count;
} order_queue;

typedef struct {
    lks_readers *team;
    pthread_t thread;
    lks_expert_reader tools;
} reader;

struct lks_readers {
    const lks_catalog *catalog;
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_finished;
    reader members[N_THREADS];
    uint32_t n_started;
    order orders[MOST_READS];
    order_queue unused, waiting, finished; /* the first is not shared */
    bool *is_known_finite;                 /* by id */
    bool is_dismissed, have_rings;
    unsigned seed;
};

static void push(order_queue *queue, order *item) {
    item->next = NULL;
    *(queue->count++ ? &queue->last->next : &queue->first) = item;
    queue->last = item;
}

static order *pop(order_queue *queue) {
    order *item = queue->first;
    queue->first = item->next;
    queue->count--;
    return item;
}

static uint64_t stored_offset(const lks_weight_part *part) {
    const lks_tensor *tensor = part->tensor;
    return tensor->offset + part->first_row * (tensor->bytes / lks_tensor_rows(tensor));
}

/* A write sets the file's time before it changes a byte, so asking after the read misses none. */
static bool check_unwritten(const lks_source *source, const lks_weight_part *part, lks_error *err) {
    const lks_file *file = &source->files[part->tensor->file];
    bool is_intact = lks_file_is_unwritten(file);
    if (is_intact && (!part->scales || lks_file_is_unwritten(&source->files[part->scales->file])))
        return true;
    return lks_fail(
        err, LKS_EIO,
        "cannot read %s at byte %" PRIu64 " of %" PRIu64 ": %s was cut or changed after it was opened",
        file->path, stored_offset(part), file->size, is_intact ? "the file with its scales" : "the file");
}

static bool read_matrix(reader *self, const order *item, uint32_t matrix, bool is_known_finite,
                        lks_error *err) {
    const lks_catalog *catalog = self->team->catalog;
    const lks_streamed_layer *layer = &catalog->layers[item->result.expert / catalog->census.n_experts];
    uint32_t expert = item->result.expert % catalog->census.n_experts;
    const lks_weight *bank = &layer->banks[matrix];
    bool ok = lks_read_expert(&self->tools, bank, expert, is_known_finite,
                              item->memory + layer->form.offsets[matrix], err);
    return (ok || err->code != LKS_EIO) && check_unwritten(catalog->source, &bank->parts[expert], err) && ok;
}

static void *work(void *argument) {
    reader *self = argument;
    lks_readers *team = self->team;
    pthread_mutex_lock(&team->lock);
    while (!team->is_dismissed) {
        if (team->waiting.count == 0) {
            pthread_cond_wait(&team->has_work, &team->lock);
            continue;
        }
        order *item = team->waiting.first;
        uint32_t matrix = item->n_taken++;
        if (item->n_taken == LKS_EXPERT_MATRICES)
            pop(&team->waiting);
        bool *is_known_finite = &team->is_known_finite[item->result.expert], skips_check = *is_known_finite;
        pthread_mutex_unlock(&team->lock);
        lks_error err;
        bool ok = read_matrix(self, item, matrix, skips_check, &err);
        pthread_mutex_lock(&team->lock);
        if (!ok)
            item->result.err = err;
        if (++item->n_done == LKS_EXPERT_MATRICES) {
            *is_known_finite = item->result.err.code == LKS_OK;
            push(&team->finished, item);
            pthread_cond_signal(&team->has_finished);
        }
    }
    pthread_mutex_unlock(&team->lock);
    return NULL;
}

static bool start_member(lks_readers *team, lks_error *err) {
    reader *member = &team->members[team->n_started];
    *member = (reader){.team = team, .tools = {.source = team->catalog->source, .direct = lks_direct_open()}};
    if (!member->tools.direct)
        return lks_fail(err, LKS_ENOMEM, "no memory to read experts");
    team->have_rings &= lks_direct_has_ring(member->tools.direct);
    int status = pthread_create(&member->thread, NULL, work, member);
    team->n_started += status == 0;
    return status == 0 ||
           lks_fail(err, LKS_ENOMEM, "cannot start a thread to read experts: %s", strerror(status));
}

bool lks_readers_open(lks_readers **out, const lks_catalog *catalog, lks_error *err) {
    lks_readers *team = *out = calloc(1, sizeof *team);
    if (!team)
        return lks_fail(err, LKS_ENOMEM, "no memory to read experts");
    team->catalog = catalog;
    team->have_rings = true;
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->has_work, NULL);
    pthread_cond_init(&team->has_finished, NULL);
    for (size_t i = 0; i < MOST_READS; i++)
        push(&team->unused, &team->orders[i]);
    team->is_known_finite =
        calloc((size_t)catalog->census.n_layers * catalog->census.n_experts, sizeof(bool));
    if (!team->is_known_finite)
        return lks_fail(err, LKS_ENOMEM, "no memory to read experts");
    while (team->n_started < N_THREADS)
        if (!start_member(team, err))
            return false;
    return true;
}

bool lks_readers_have_rings(const lks_readers *readers) {
    return readers->have_rings;
}

bool lks_readers_have_room(const lks_readers *readers) {
    return readers->unused.count > 0;
}

void lks_readers_start(lks_readers *readers, uint32_t expert, char *memory) {
    order *item = pop(&readers->unused);
    *item = (order){.result.expert = expert};
    item->memory = memory;
    pthread_mutex_lock(&readers->lock);
    push(&readers->waiting, item);
    pthread_mutex_unlock(&readers->lock);
    for (size_t i = 0; i < LKS_EXPERT_MATRICES; i++)
        pthread_cond_signal(&readers->has_work);
}

bool lks_readers_collect(lks_readers *readers, lks_collecting how, lks_finished_read *out) {
    order_queue *finished = &readers->finished;
    uint32_t n_started = MOST_READS - readers->unused.count;
    if (n_started == 0)
        return false;
    uint32_t n_awaited = how == LKS_COLLECT_ANY_ONE ? n_started : how == LKS_COLLECT_NEXT;
    pthread_mutex_lock(&readers->lock);
    while (finished->count < n_awaited)
        pthread_cond_wait(&readers->has_finished, &readers->lock);
    for (uint32_t i = how == LKS_COLLECT_ANY_ONE ? (uint32_t)rand_r(&readers->seed) % n_started : 0; i > 0;
         i--)
        push(finished, pop(finished));
    order *item = finished->count > 0 ? pop(finished) : NULL;
    pthread_mutex_unlock(&readers->lock);
    if (!item)
        return false;
    *out = item->result;
    push(&readers->unused, item);
    return true;
}

void lks_readers_close(lks_readers *readers) {
    if (!readers)
        return;
    pthread_mutex_lock(&readers->lock);
    readers->is_dismissed = true;
    pthread_cond_broadcast(&readers->has_work);
    pthread_mutex_unlock(&readers->lock);
    for (uint32_t i = 0; i < readers->n_started; i++)
        pthread_join(readers->members[i].thread, NULL);
    for (reader *member = readers->members; member < readers->members + N_THREADS; member++) {
        lks_direct_close(member->tools.direct);
        lks_buffer_free(&member->tools.stored);
    }
    free(readers->is_known_finite);
    free(readers);
}
