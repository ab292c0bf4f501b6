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

static bool add_move(lks_mirror *mirror, lks_page_copy page, lks_error *err) {
    const lks_shelf *shelf =
        page.slot_class < LKS_SLOT_CLASSES ? &mirror->session->shelves[page.slot_class] : NULL;
    if (!shelf || page.arena_slot >= shelf->arena_slots || page.device_slot >= shelf->device_slots)
        return lks_fail(err, LKS_EFORMAT, "damaged copy: arena slot %u or device slot %u does not exist",
                        page.arena_slot, page.device_slot);
    if (shelf->own_bytes == 0)
        return true;
    lks_page_move move = {
        .slot = page.device_slot,
        .is_checkpoint = page.slot_class == LKS_CHECKPOINTS,
        .is_pinned = lks_pinner_note_use(mirror->pinner, page.slot_class, page.arena_slot),
        .host = shelf->view.base + page.arena_slot * shelf->slot_bytes + shelf->offset,
    };
    return lks_buffer_append(&mirror->moves, &move, sizeof move) ||
           lks_fail(err, LKS_ENOMEM, "no host memory to copy pages");
}

static bool copy_pages(lks_mirror *mirror, const lks_copy_message *copy, lks_error *err) {
    const lks_session *session = mirror->session;
    lks_buffer_truncate(&mirror->moves, 0);
    for (uint32_t i = 0; i < LKS_N_ITEMS(copy->pages, lks_page_copy); i++)
        if (!add_move(mirror, LKS_ITEMS(copy->pages, lks_page_copy)[i], err))
            return false;
    uint32_t n_moves = LKS_N_ITEMS(mirror->moves, lks_page_move);
    lks_fault fault = {0};
    return n_moves == 0 ||
           session->backend->copy_pages(session->device, LKS_ITEMS(mirror->moves, lks_page_move), n_moves,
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
