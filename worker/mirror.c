#include "worker/mirror.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct lks_mirror {
    const lks_session *session;
    lks_link *link;
    pthread_t thread;
};

static bool copy_page(lks_mirror *mirror, lks_page_copy copy, bool to_host, lks_error *err) {
    const lks_session *session = mirror->session;
    if (copy.arena_slot >= session->sizes.arena_slots || copy.device_slot >= session->sizes.device_slots)
        return lks_fail(err, LKS_EFORMAT, "damaged copy: arena slot %u or device slot %u does not exist",
                        copy.arena_slot, copy.device_slot);
    lks_fault fault = {0};
    char *page = session->arena.base + copy.arena_slot * session->page_bytes;
    return session->backend->copy_page(session->device, copy.device_slot, page, to_host, &fault) ||
           lks_session_fail(&fault, err);
}

static void *store_pages(void *context) {
    lks_mirror *mirror = context;
    lks_message_kind kind;
    lks_page_copy copy;
    lks_error err;
    while (lks_link_receive(mirror->link, true, &kind, &err) == LKS_LINK_MESSAGE &&
           lks_link_read(mirror->link, LKS_MESSAGE_STORE, &copy, &err) &&
           copy_page(mirror, copy, true, &err) &&
           lks_link_send(mirror->link, LKS_MESSAGE_STORED, &copy, &err)) {
    }
    /* Goes nowhere if the loop ended because the link was shut. */
    lks_link_send(mirror->link, LKS_MESSAGE_FAILURE, &err, NULL);
    return NULL;
}

bool lks_mirror_open(lks_mirror **out, const lks_session *session, lks_link *link, lks_error *err) {
    lks_mirror *mirror = *out = malloc(sizeof *mirror);
    if (!mirror)
        return lks_fail(err, LKS_ENOMEM, "no host memory for the page copier");
    *mirror = (lks_mirror){.session = session, .link = link};
    int status = pthread_create(&mirror->thread, NULL, store_pages, mirror);
    if (status == 0)
        return true;
    free(mirror);
    *out = NULL;
    return lks_fail(err, LKS_ENOMEM, "cannot start the page copier: %s", strerror(status));
}

bool lks_mirror_load(lks_mirror *mirror, lks_page_copy copy, lks_error *err) {
    return copy_page(mirror, copy, false, err);
}

void lks_mirror_close(lks_mirror *mirror) {
    if (!mirror)
        return;
    lks_link_shut(mirror->link);
    pthread_join(mirror->thread, NULL);
    free(mirror);
}
