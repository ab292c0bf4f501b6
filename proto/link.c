/* The only file that uses nng. Each worker process gets new sockets in a new folder, so no message meant for
 * a dead worker can reach its replacement.
 *
 * The bytes are those of nng's pair0 over ipc, but they are framed here, on its byte streams. In nng 1.5 a
 * pair0 pipe that closes between a message's length and its body never ends its read, and nng_close then
 * hangs for good. A worker that is killed while it answers brings that about. */
#include "proto/link.h"

#include <endian.h>
#include <errno.h>
#include <nng/nng.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <unistd.h>

#define MAX_MESSAGE_BYTES ((size_t)1 << 30)
#define REPLY_BACKLOG 2 /* small, because a result may hold megabytes of logits */
#define HEAD_BYTES 9    /* a 1, and the body's size, big-endian */
/* Every read wakes one of nng's threads, so a small message is taken with its head in one. */
#define AHEAD_BYTES 8192

static const char greeting[8] = {0, 'S', 'P', 0, 0, 0x10, 0, 0};

typedef struct frame {
    STAILQ_ENTRY(frame) queued;
    size_t size, moved;
    char bytes[];
} frame;

typedef struct {
    STAILQ_HEAD(, frame) frames;
    unsigned count, most;
} frame_queue;

typedef enum { GREETING, HEAD, BODY } part;

struct lks_link {
    bool is_worker;
    int fd;
    nng_stream_listener *listener;
    nng_aio *connecting, *reading, *writing;
    nng_aio *polling; /* has no callback, so it waits for no other thread */
    frame *received;
    pthread_mutex_t sending; /* guards encoded */
    lks_buffer encoded;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    nng_stream *stream; /* NULL until the other end is there */
    bool is_shut, is_lost, is_reading, is_writing, is_polled;
    void (*on_lost)(void);
    frame_queue in, out;
    frame *arriving;
    part awaited;
    char ahead[AHEAD_BYTES]; /* what a read brings beyond `arriving` */
};

/* ---- Frames ---- */

static frame *new_frame(size_t size) {
    frame *made = malloc(sizeof *made + size);
    if (made)
        *made = (frame){.size = size};
    return made;
}

static void push(frame_queue *queue, frame *last) {
    STAILQ_INSERT_TAIL(&queue->frames, last, queued);
    queue->count++;
}

static frame *pop(frame_queue *queue) {
    frame *first = STAILQ_FIRST(&queue->frames);
    STAILQ_REMOVE_HEAD(&queue->frames, queued);
    queue->count--;
    return first;
}

static nng_iov rest_of(frame *at) {
    return (nng_iov){.iov_buf = at->bytes + at->moved, .iov_len = at->size - at->moved};
}

/* ---- Moving bytes, under the lock ---- */

static bool is_open(const lks_link *link) {
    return link->stream && !link->is_shut && !link->is_lost;
}

static void begin_read(lks_link *link, nng_aio *read) {
    nng_aio_set_iov(read, 2, (nng_iov[]){rest_of(link->arriving), {link->ahead, AHEAD_BYTES}});
    nng_stream_recv(link->stream, read);
}

static void pump(lks_link *link) {
    if (!is_open(link))
        return;
    if (!link->is_writing && link->out.count > 0) {
        link->is_writing = true;
        nng_aio_set_iov(link->writing, 1, (nng_iov[]){rest_of(STAILQ_FIRST(&link->out.frames))});
        nng_stream_send(link->stream, link->writing);
    }
    if (!link->is_reading && !link->is_polled && link->in.count <= link->in.most) {
        link->is_reading = true;
        begin_read(link, link->reading);
    }
}

/* Takes the part that has arrived, and makes room for the next. */
static bool take_part(lks_link *link) {
    frame *whole = link->arriving;
    uint64_t size = HEAD_BYTES;
    bool is_sound = link->awaited != GREETING || memcmp(whole->bytes, greeting, sizeof greeting) == 0;
    if (link->awaited == HEAD) {
        memcpy(&size, whole->bytes + 1, sizeof size);
        size = be64toh(size);
        is_sound = whole->bytes[0] == 1 && size > 0 && size <= MAX_MESSAGE_BYTES;
    }
    if (link->awaited == BODY) {
        push(&link->in, whole);
        if (link->fd >= 0 && link->in.count == 1)
            eventfd_write(link->fd, 1);
    } else {
        free(whole);
    }
    link->awaited = link->awaited == HEAD ? BODY : HEAD;
    link->arriving = is_sound ? new_frame(size) : NULL;
    return link->arriving != NULL;
}

static bool take_bytes(lks_link *link, size_t count) {
    size_t n_taken = MIN(count, rest_of(link->arriving).iov_len);
    link->arriving->moved += n_taken;
    for (const char *next = link->ahead; link->arriving->moved == link->arriving->size; next += n_taken) {
        if (!take_part(link))
            return false;
        count -= n_taken;
        link->arriving->moved = n_taken = MIN(count, link->arriving->size);
        memcpy(link->arriving->bytes, next, n_taken);
    }
    return true;
}

/* A cancel may come too late to stop a read, and bytes that were read count. */
static bool end_read(lks_link *link, nng_aio *read) {
    size_t count = nng_aio_count(read);
    return count > 0 ? take_bytes(link, count) : nng_aio_result(read) == NNG_ECANCELED;
}

/* Ends one of nng's operations, and gives up the lock. */
static void carry_on(lks_link *link, bool succeeded) {
    void (*on_lost)(void) = !succeeded && !link->is_lost && !link->is_shut ? link->on_lost : NULL;
    link->is_lost |= !succeeded;
    if (link->is_lost && link->stream)
        nng_stream_close(link->stream);
    pump(link);
    pthread_mutex_unlock(&link->lock);
    pthread_cond_broadcast(&link->changed);
    if (on_lost)
        on_lost();
}

static void on_read(void *context) {
    lks_link *link = context;
    pthread_mutex_lock(&link->lock);
    link->is_reading = false;
    carry_on(link, end_read(link, link->reading));
}

static void on_written(void *context) {
    lks_link *link = context;
    pthread_mutex_lock(&link->lock);
    link->is_writing = false;
    frame *first = STAILQ_FIRST(&link->out.frames);
    first->moved += nng_aio_count(link->writing);
    if (first->moved == first->size)
        free(pop(&link->out));
    carry_on(link, nng_aio_result(link->writing) == 0);
}

static void on_connected(void *context) {
    lks_link *link = context;
    pthread_mutex_lock(&link->lock);
    if (nng_aio_result(link->connecting) == 0)
        link->stream = nng_aio_get_output(link->connecting, 0);
    carry_on(link, link->stream != NULL);
}

/* ---- Opening ---- */

static int dial(lks_link *link, const char *url) {
    nng_stream_dialer *dialer = NULL;
    int status = nng_stream_dialer_alloc(&dialer, url);
    if (status != 0)
        return status;
    nng_stream_dialer_dial(dialer, link->connecting);
    nng_aio_wait(link->connecting);
    nng_stream_dialer_free(dialer);
    return nng_aio_result(link->connecting);
}

static int listen_for_one(lks_link *link, const char *url) {
    if ((link->fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return errno == ENOMEM ? NNG_ENOMEM : NNG_ENOFILES;
    int status = nng_stream_listener_alloc(&link->listener, url);
    if (status == 0 && (status = nng_stream_listener_listen(link->listener)) == 0)
        nng_stream_listener_accept(link->listener, link->connecting);
    return status;
}

static int connect_link(lks_link *link, const char *url) {
    frame *first = new_frame(sizeof greeting);
    if (!first)
        return NNG_ENOMEM;
    memcpy(first->bytes, greeting, sizeof greeting);
    push(&link->out, first);
    int status = (link->arriving = new_frame(sizeof greeting)) ? 0 : NNG_ENOMEM;
    if (status != 0 || (status = nng_aio_alloc(&link->connecting, on_connected, link)) != 0 ||
        (status = nng_aio_alloc(&link->reading, on_read, link)) != 0 ||
        (status = nng_aio_alloc(&link->polling, NULL, NULL)) != 0 ||
        (status = nng_aio_alloc(&link->writing, on_written, link)) != 0)
        return status;
    return link->is_worker ? dial(link, url) : listen_for_one(link, url);
}

static bool open_link(lks_link **out, const char *folder, const char *name, bool is_worker, lks_error *err) {
    char url[LKS_PATH_BYTES];
    snprintf(url, sizeof url, "ipc://%s/%s", folder, name);
    lks_link *link = *out = calloc(1, sizeof *link);
    if (!link)
        return lks_fail(err, LKS_ENOMEM, "no host memory for a worker's socket");
    link->is_worker = is_worker;
    link->fd = -1;
    pthread_mutex_init(&link->sending, NULL);
    pthread_mutex_init(&link->lock, NULL);
    pthread_cond_init(&link->changed, NULL);
    STAILQ_INIT(&link->in.frames);
    STAILQ_INIT(&link->out.frames);
    link->in.most = is_worker ? LKS_LINK_BACKLOG : REPLY_BACKLOG;
    link->out.most = is_worker ? REPLY_BACKLOG : LKS_LINK_BACKLOG;
    int status = connect_link(link, url);
    if (status == 0)
        return true;
    lks_link_close(link);
    *out = NULL;
    return lks_fail(err, LKS_EIO, "cannot %s %s/%s: %s", is_worker ? "connect to" : "listen on", folder, name,
                    nng_strerror(status));
}

bool lks_link_listen(lks_link **out, const char *folder, const char *name, lks_error *err) {
    return open_link(out, folder, name, false, err);
}

bool lks_link_dial(lks_link **out, const char *folder, const char *name, lks_error *err) {
    return open_link(out, folder, name, true, err);
}

void lks_link_on_lost(lks_link *link, void (*on_lost)(void)) {
    pthread_mutex_lock(&link->lock);
    link->on_lost = on_lost;
    pthread_mutex_unlock(&link->lock);
}

void lks_link_remove_folder(const char *folder) {
    static const char *const names[] = {LKS_JOBS_SOCKET, LKS_COPIES_SOCKET};
    for (size_t i = 0; i < LKS_COUNT(names); i++) {
        char path[LKS_PATH_BYTES];
        snprintf(path, sizeof path, "%s/%s", folder, names[i]);
        unlink(path);
    }
    rmdir(folder);
}

int lks_link_fd(const lks_link *link) {
    return link->fd;
}

/* ---- Messages ---- */

static bool enqueue(lks_link *link, frame *message, lks_error *err) {
    pthread_mutex_lock(&link->lock);
    while (link->is_worker && !link->is_shut && link->out.count > link->out.most)
        pthread_cond_wait(&link->changed, &link->lock);
    const char *refusal = link->is_shut                      ? "the link is shut"
                          : link->out.count > link->out.most ? "too many are unread"
                                                             : NULL;
    if (refusal)
        free(message);
    else
        push(&link->out, message);
    pump(link);
    pthread_mutex_unlock(&link->lock);
    return !refusal || lks_fail(err, LKS_EIO, "cannot send a message: %s", refusal);
}

static bool encode_and_send(lks_link *link, lks_message_kind kind, const void *message, lks_error *err) {
    if (!lks_codec_encode(&link->encoded, kind, lks_message_record(kind), message, err))
        return false;
    size_t size = link->encoded.size;
    if (size > MAX_MESSAGE_BYTES)
        return lks_fail(err, LKS_EUNSUPPORTED, "a message of %zu bytes is over the limit of %zu", size,
                        MAX_MESSAGE_BYTES);
    frame *framed = new_frame(HEAD_BYTES + size);
    if (!framed)
        return lks_fail(err, LKS_ENOMEM, "no host memory for a message of %zu bytes", size);
    framed->bytes[0] = 1;
    memcpy(framed->bytes + 1, &(uint64_t){htobe64(size)}, sizeof(uint64_t));
    memcpy(framed->bytes + HEAD_BYTES, link->encoded.data, size);
    if (kind == LKS_MESSAGE_MODEL) /* large, and sent once */
        lks_buffer_free(&link->encoded);
    return enqueue(link, framed, err);
}

bool lks_link_send(lks_link *link, lks_message_kind kind, const void *message, lks_error *err) {
    pthread_mutex_lock(&link->sending);
    bool ok = encode_and_send(link, kind, message, err);
    pthread_mutex_unlock(&link->sending);
    return ok;
}

void lks_link_set_polled(lks_link *link, bool is_polled) {
    pthread_mutex_lock(&link->lock);
    link->is_polled = is_polled;
    if (is_polled && link->is_reading)
        nng_aio_cancel(link->reading);
    pump(link);
    pthread_mutex_unlock(&link->lock);
}

/* nng has no read that does not wait, but it tries each one at once. */
bool lks_link_poll(lks_link *link) {
    pthread_mutex_lock(&link->lock);
    bool is_sound = true;
    if (is_open(link) && !link->is_reading && link->in.count == 0) {
        begin_read(link, link->polling);
        nng_aio_cancel(link->polling);
        nng_aio_wait(link->polling);
        is_sound = end_read(link, link->polling);
    }
    bool has_message = link->in.count > 0;
    carry_on(link, is_sound);
    return has_message;
}

lks_link_state lks_link_receive(lks_link *link, bool wait, lks_message_kind *kind, lks_error *err) {
    pthread_mutex_lock(&link->lock);
    while (wait && !link->is_shut && link->in.count == 0) {
        link->is_polled = false;
        pump(link);
        pthread_cond_wait(&link->changed, &link->lock);
    }
    bool is_shut = link->is_shut;
    frame *message = !is_shut && link->in.count > 0 ? pop(&link->in) : NULL;
    if (message && link->fd >= 0 && link->in.count == 0)
        eventfd_read(link->fd, &(eventfd_t){0});
    pump(link);
    pthread_mutex_unlock(&link->lock);
    if (is_shut)
        lks_error_set(err, LKS_EIO, "cannot receive a message: the link is shut");
    if (!message)
        return is_shut ? LKS_LINK_BROKEN : LKS_LINK_EMPTY;
    free(link->received);
    link->received = message;
    uint32_t found;
    if (!lks_codec_kind(message->bytes, message->size, &found, err))
        return LKS_LINK_BROKEN;
    *kind = found < LKS_MESSAGE_KINDS ? (lks_message_kind)found : LKS_MESSAGE_KINDS;
    return LKS_LINK_MESSAGE;
}

size_t lks_link_last_size(const lks_link *link) {
    return link->received ? link->received->size : 0;
}

bool lks_link_read(lks_link *link, lks_message_kind kind, void *message, lks_error *err) {
    return lks_codec_decode(link->received->bytes, link->received->size, kind, lks_message_record(kind),
                            message, err);
}

/* ---- Closing ---- */

void lks_link_shut(lks_link *link) {
    pthread_mutex_lock(&link->lock);
    link->is_shut = true;
    if (link->stream)
        nng_stream_close(link->stream);
    pthread_mutex_unlock(&link->lock);
    pthread_cond_broadcast(&link->changed);
}

void lks_link_close(lks_link *link) {
    if (!link)
        return;
    lks_link_shut(link);
    nng_aio *operations[] = {link->connecting, link->reading, link->polling, link->writing};
    for (size_t i = 0; i < LKS_COUNT(operations); i++) {
        nng_aio_stop(operations[i]);
        nng_aio_free(operations[i]);
    }
    if (link->stream)
        nng_stream_free(link->stream);
    if (link->listener)
        nng_stream_listener_free(link->listener);
    if (link->fd >= 0)
        close(link->fd);
    while (link->in.count > 0)
        free(pop(&link->in));
    while (link->out.count > 0)
        free(pop(&link->out));
    free(link->arriving);
    free(link->received);
    lks_buffer_free(&link->encoded);
    pthread_cond_destroy(&link->changed);
    pthread_mutex_destroy(&link->lock);
    pthread_mutex_destroy(&link->sending);
    free(link);
}
