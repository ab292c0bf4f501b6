#include "worker/hasher.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "proto/log.h"
#include "worker/background.h"
#include "worker/format/identity.h"
#include "worker/hash_memo.h"

#define NICENESS 10
/* File times advance in ticks: a kernel's 10 ms at most, or up to 2 s where they are whole seconds. */
#define FINE_TICK_SECONDS 0.03
#define COARSE_TICK_SECONDS 2.03

struct lks_hasher {
    lks_file *files;
    uint32_t n_files, n_target_files; /* the rest are the drafter's */
    lks_digest stamp;
    bool is_stamp_reliable;
    char memo_folder[LKS_PATH_BYTES];
    lks_link *link;
    lks_background background;
    /* Under the background's lock, once it is started. */
    enum { HASHING, KNOWN, FAILED } state;
    bool was_given_up_on;
    lks_digest hash;
};

/* A file that is written again in the tick of its last change keeps its stamp, so this lets that tick end.
 * False if the change lies in the future, as on a server whose clock is ahead. */
static bool outwait_tick(const lks_file_stamp *stamp) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    double age = (double)now.tv_sec - (double)stamp->changed_seconds +
                 (double)(now.tv_nsec - stamp->changed_nanoseconds) * 1e-9;
    double tick = stamp->changed_nanoseconds ? FINE_TICK_SECONDS : COARSE_TICK_SECONDS;
    if (age >= 0 && age < tick)
        usleep((useconds_t)((tick - age) * 1e6));
    return age >= 0;
}

static void close_files(lks_hasher *hasher) {
    while (hasher->n_files > 0)
        lks_file_close(&hasher->files[--hasher->n_files]);
}

static bool hash_files(lks_hasher *hasher, lks_digest *hash, lks_error *err) {
    const atomic_bool *stop = &hasher->background.stop;
    uint32_t split = hasher->n_target_files;
    lks_digest drafter;
    if (!lks_hash_files(hasher->files, split, stop, hash, err) ||
        !lks_hash_files(hasher->files + split, hasher->n_files - split, stop, &drafter, err))
        return false;
    if (hasher->n_files > split) /* Chained, since two models could change places. */
        lks_digest_chain(hash, drafter);
    const lks_file *changed = lks_first_changed(hasher->files, hasher->n_files);
    return !changed || lks_fail(err, LKS_EIO, "%s changed while it was being hashed", changed->path);
}

static void *find_hash(void *context) {
    lks_hasher *hasher = context;
    lks_digest hash = {0};
    lks_error err;
    setpriority(PRIO_PROCESS, (id_t)gettid(), getpriority(PRIO_PROCESS, 0) + NICENESS); /* this thread's */
    bool ok = hash_files(hasher, &hash, &err);
    close_files(hasher);
    if (ok)
        lks_log(LKS_LOG_DEBUG, "hashed the weights");
    else if (err.code != LKS_ECANCELLED)
        lks_log(LKS_LOG_WARN, "the weights have no hash, so the disk cache is not used: %s", err.text);
    if (ok && hasher->is_stamp_reliable)
        lks_hash_memo_write(hasher->memo_folder, hasher->stamp, hash);

    pthread_mutex_lock(&hasher->background.lock);
    hasher->state = ok ? KNOWN : FAILED;
    hasher->hash = hash;
    bool must_send = ok && hasher->was_given_up_on;
    pthread_cond_signal(&hasher->background.changed);
    pthread_mutex_unlock(&hasher->background.lock);
    if (must_send)
        lks_link_send(hasher->link, LKS_MESSAGE_HASHED, &hash, NULL);
    return NULL;
}

static bool start_hashing(lks_hasher *hasher, const lks_source *source, const lks_source *drafter,
                          lks_error *err) {
    uint32_t split = hasher->n_target_files = source->n_files,
             count = split + (drafter ? drafter->n_files : 0);
    if (!(hasher->files = calloc(count, sizeof *hasher->files)))
        return lks_fail(err, LKS_ENOMEM, "no memory to hash %s", source->path.text);
    hasher->is_stamp_reliable = true;
    for (; hasher->n_files < count; hasher->n_files++) {
        const lks_file *file = drafter && hasher->n_files >= split ? &drafter->files[hasher->n_files - split]
                                                                   : &source->files[hasher->n_files];
        if (!lks_file_duplicate(&hasher->files[hasher->n_files], file, err))
            return false;
        hasher->is_stamp_reliable &= outwait_tick(&file->stamp);
    }
    return lks_background_start(&hasher->background, find_hash, hasher, "hash the weights", err);
}

bool lks_hasher_open(lks_hasher **out, const lks_source *source, const lks_source *drafter,
                     const char *memo_folder, lks_link *link, lks_error *err) {
    lks_hasher *hasher = *out = calloc(1, sizeof *hasher);
    if (!hasher)
        return lks_fail(err, LKS_ENOMEM, "no memory to hash %s", source->path.text);
    snprintf(hasher->memo_folder, sizeof hasher->memo_folder, "%s", memo_folder);
    hasher->stamp = lks_joint_stamp(source, drafter);
    hasher->link = link;
    if (lks_hash_memo_read(memo_folder, hasher->stamp, &hasher->hash)) {
        lks_log(LKS_LOG_DEBUG, "remembered the hash of the weights");
        hasher->state = KNOWN;
        return true;
    }
    if (start_hashing(hasher, source, drafter, err))
        return true;
    lks_hasher_close(hasher);
    *out = NULL;
    return false;
}

bool lks_hasher_wait(lks_hasher *hasher, uint32_t milliseconds, lks_digest *hash) {
    lks_background *background = &hasher->background;
    if (!background->is_started) {
        *hash = hasher->hash;
        return true;
    }
    struct timespec deadline = lks_time_after(CLOCK_MONOTONIC, milliseconds);
    pthread_mutex_lock(&background->lock);
    while (hasher->state == HASHING &&
           pthread_cond_timedwait(&background->changed, &background->lock, &deadline) == 0) {
    }
    bool is_known = hasher->state == KNOWN;
    hasher->was_given_up_on = !is_known;
    if (is_known)
        *hash = hasher->hash;
    pthread_mutex_unlock(&background->lock);
    return is_known;
}

bool lks_hasher_close(lks_hasher *hasher) {
    if (!hasher)
        return true;
    if (!lks_background_stop(&hasher->background))
        return false;
    close_files(hasher);
    free(hasher->files);
    free(hasher);
    return true;
}
