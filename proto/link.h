/* proto/link.h: a private, ordered channel of messages between the daemon and one worker process.
 * Any thread may send on a link or shut it. Only one may receive. */
#ifndef LKS_PROTO_LINK_H
#define LKS_PROTO_LINK_H

#include "proto/messages.h"

/* How many messages the daemon may have sent that the worker has not taken. */
#define LKS_LINK_BACKLOG 16

typedef struct lks_link lks_link;

/* The daemon's end, at folder/name. It never blocks. The caller owns *out, which is NULL on failure. */
bool lks_link_listen(lks_link **out, const char *folder, const char *name, lks_error *err);
/* The worker's end. Sending blocks while the daemon does not read, which bounds the memory in between. */
bool lks_link_dial(lks_link **out, const char *folder, const char *name, lks_error *err);
/* on_lost runs, on any thread, should the other end vanish. */
void lks_link_on_lost(lks_link *link, void (*on_lost)(void));
/* Removes a worker's sockets and their folder. Connected links go on working. */
void lks_link_remove_folder(const char *folder);

/* A descriptor that is readable while a message waits. It belongs to the link. */
int lks_link_fd(const lks_link *link);

bool lks_link_send(lks_link *link, lks_message_kind kind, const void *message, lks_error *err);

typedef enum { LKS_LINK_MESSAGE, LKS_LINK_EMPTY, LKS_LINK_BROKEN } lks_link_state;

/* A polled link is read by lks_link_poll alone, so a message need not wait for two threads to wake. A receive
 * that has to wait ends this. */
void lks_link_set_polled(lks_link *link, bool is_polled);
/* Never waits. Says whether a message can be taken. */
bool lks_link_poll(lks_link *link);
/* Takes the next message and says its kind. err is set with LKS_LINK_BROKEN. */
lks_link_state lks_link_receive(lks_link *link, bool wait, lks_message_kind *kind, lks_error *err);
size_t lks_link_last_size(const lks_link *link); /* of the message that was taken last, or 0 */
/* Decodes the message that was taken last, which must be of this kind. */
bool lks_link_read(lks_link *link, lks_message_kind kind, void *message, lks_error *err);

/* Breaks the link, and wakes a thread that waits on it. */
void lks_link_shut(lks_link *link);
void lks_link_close(lks_link *link); /* Accepts NULL. */

#endif
