/* The only file that uses nng. Each worker process gets new pair0 sockets in a new folder, so no message
 * meant for a dead worker can reach its replacement. */
#include "proto/link.h"

#include <nng/nng.h>
#include <nng/protocol/pair0/pair.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_MESSAGE_BYTES ((size_t)1 << 30)
#define REPLY_BACKLOG 2 /* small, because a result may hold megabytes of logits */

struct lks_link {
    nng_socket socket;
    bool is_worker;
    atomic_bool is_shut;
    int fd;
    void (*on_lost)(void);
    nng_msg *received;
    pthread_mutex_t sending; /* guards encoded */
    lks_buffer encoded;
};

static void pipe_removed(nng_pipe pipe, nng_pipe_ev event, void *context) {
    (void)pipe;
    (void)event;
    lks_link *link = context;
    if (!atomic_load(&link->is_shut))
        link->on_lost();
}

static int connect_socket(lks_link *link, const char *url) {
    int status =
        nng_socket_set_int(link->socket, NNG_OPT_SENDBUF, link->is_worker ? REPLY_BACKLOG : LKS_LINK_BACKLOG);
    if (status == 0)
        status = nng_socket_set_int(link->socket, NNG_OPT_RECVBUF,
                                    link->is_worker ? LKS_LINK_BACKLOG : REPLY_BACKLOG);
    if (status == 0)
        status = nng_socket_set_size(link->socket, NNG_OPT_RECVMAXSZ, MAX_MESSAGE_BYTES);
    if (status == 0 && !link->is_worker)
        status = nng_socket_get_int(link->socket, NNG_OPT_RECVFD, &link->fd);
    if (status != 0)
        return status;
    return link->is_worker ? nng_dial(link->socket, url, NULL, 0) : nng_listen(link->socket, url, NULL, 0);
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
    int status = nng_pair0_open(&link->socket);
    if (status == 0)
        status = connect_socket(link, url);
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
    link->on_lost = on_lost;
    nng_pipe_notify(link->socket, NNG_PIPE_EV_REM_POST, pipe_removed, link);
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

static bool encode_and_send(lks_link *link, lks_message_kind kind, const void *message, lks_error *err) {
    if (!lks_codec_encode(&link->encoded, kind, lks_message_record(kind), message, err))
        return false;
    size_t size = link->encoded.size;
    /* nng would report success and then drop the connection. */
    if (size > MAX_MESSAGE_BYTES)
        return lks_fail(err, LKS_EUNSUPPORTED, "a message of %zu bytes is over the limit of %zu", size,
                        MAX_MESSAGE_BYTES);
    int status = nng_send(link->socket, link->encoded.data, size, link->is_worker ? 0 : NNG_FLAG_NONBLOCK);
    if (kind == LKS_MESSAGE_MODEL) /* large, and sent once */
        lks_buffer_free(&link->encoded);
    return status == 0 || lks_fail(err, LKS_EIO, "cannot send a message: %s", nng_strerror(status));
}

bool lks_link_send(lks_link *link, lks_message_kind kind, const void *message, lks_error *err) {
    pthread_mutex_lock(&link->sending);
    bool ok = encode_and_send(link, kind, message, err);
    pthread_mutex_unlock(&link->sending);
    return ok;
}

lks_link_state lks_link_receive(lks_link *link, bool wait, lks_message_kind *kind, lks_error *err) {
    nng_msg *message;
    int status = nng_recvmsg(link->socket, &message, wait ? 0 : NNG_FLAG_NONBLOCK);
    if (status == NNG_EAGAIN)
        return LKS_LINK_EMPTY;
    if (status != 0) {
        lks_error_set(err, LKS_EIO, "cannot receive a message: %s", nng_strerror(status));
        return LKS_LINK_BROKEN;
    }
    if (link->received)
        nng_msg_free(link->received);
    link->received = message;
    uint32_t found;
    if (!lks_codec_kind(nng_msg_body(message), nng_msg_len(message), &found, err))
        return LKS_LINK_BROKEN;
    *kind = found < LKS_MESSAGE_KINDS ? (lks_message_kind)found : LKS_MESSAGE_KINDS;
    return LKS_LINK_MESSAGE;
}

bool lks_link_read(lks_link *link, lks_message_kind kind, void *message, lks_error *err) {
    return lks_codec_decode(nng_msg_body(link->received), nng_msg_len(link->received), kind,
                            lks_message_record(kind), message, err);
}

void lks_link_shut(lks_link *link) {
    if (!atomic_exchange(&link->is_shut, true) && nng_socket_id(link->socket) > 0)
        nng_close(link->socket);
}

void lks_link_close(lks_link *link) {
    if (!link)
        return;
    lks_link_shut(link);
    if (link->received)
        nng_msg_free(link->received);
    lks_buffer_free(&link->encoded);
    pthread_mutex_destroy(&link->sending);
    free(link);
}
