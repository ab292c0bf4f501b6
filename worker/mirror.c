#include "worker/mirror.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct lks_mirror {
    const lks_session *session;
    lks_pinner *pinner;
    lks_link *link;
    pthread_t thread;
    lks_buffer moves; /* lks_page_move */
};

static bool copy_pages(lks_mirror *mirror, const lks_copy_message *copy, lks_error *err) {
    const lks_session *session = mirror->session;
    uint32_t n_pages = LKS_N_ITEMS(copy->pages, lks_page_copy);
    uint32_t n_pinned = lks_pinner_slots(mirror->pinner), highest = 0;
    lks_buffer_truncate(&mirror->moves, 0);
    for (uint32_t i = 0; i < n_pages; i++) {
        lks_page_copy page = LKS_ITEMS(copy->pages, lks_page_copy)[i];
        if (page.arena_slot >= session->sizes.arena_slots || page.device_slot >= session->sizes.device_slots)
            return lks_fail(err, LKS_EFORMAT, "damaged copy: arena slot %u or device slot %u does not exist",
                            page.arena_slot, page.device_slot);
        lks_page_move move = {
            .slot = page.device_slot,
            .is_pinned = page.arena_slot < n_pinned,
            .host = session->arena.base + page.arena_slot * session->page_bytes + session->layers_offset,
        };
        if (!lks_buffer_append(&mirror->moves, &move, sizeof move))
            return lks_fail(err, LKS_ENOMEM, "no host memory to copy %u pages", n_pages);
        highest = page.arena_slot > highest ? page.arena_slot : highest;
    }
    lks_pinner_note_use(mirror->pinner, highest);
    lks_fault fault = {0};
    return session->backend->copy_pages(session->device, LKS_ITEMS(mirror->moves, lks_page_move), n_pages,
                                        copy->to_arena, &fault) ||
           lks_session_fail(&fault, err);
}

static void *answer_copies(void *context) {
    lks_mirror *mirror = context;
    lks_message_kind kind;
    lks_copy_message copy = {0};
    lks_error err;
    while (lks_link_receive(mirror->link, true, &kind, &err) == LKS_LINK_MESSAGE &&
           lks_link_read(mirror->link, LKS_MESSAGE_COPY, &copy, &err) && copy_pages(mirror, &copy, &err) &&
           lks_link_send(mirror->link, LKS_MESSAGE_COPIED, NULL, &err)) {
    }
    /* Goes nowhere if the loop ended because the link was shut. */
    lks_link_send(mirror->link, LKS_MESSAGE_FAILURE, &err, NULL);
    lks_message_release(LKS_MESSAGE_COPY, &copy);
    return NULL;
}

bool lks_mirror_open(lks_mirror **out, const lks_session *session, lks_pinner *pinner, lks_link *link,
                     lks_error *err) {
    lks_mirror *mirror = *out = malloc(sizeof *mirror);
    if (!mirror)
        return lks_fail(err, LKS_ENOMEM, "no host memory for the page copier");
    *mirror = (lks_mirror){.session = session, .pinner = pinner, .link = link};
    int status = pthread_create(&mirror->thread, NULL, answer_copies, mirror);
    if (status == 0)
        return true;
    free(mirror);
    *out = NULL;
    return lks_fail(err, LKS_ENOMEM, "cannot start the page copier: %s", strerror(status));
}

void lks_mirror_close(lks_mirror *mirror) {
    if (!mirror)
        return;
    lks_link_shut(mirror->link);
    pthread_join(mirror->thread, NULL);
    lks_buffer_free(&mirror->moves);
    free(mirror);
}
