/* daemon/text/reply/reply.h: a reply as every API sees it. It is a list of parts, of which only the last can
 * grow, and a stream of events that tell of them. The text of a part is valid UTF-8. */
#ifndef LKS_DAEMON_TEXT_REPLY_REPLY_H
#define LKS_DAEMON_TEXT_REPLY_REPLY_H

#include "proto/buffer.h"

typedef enum { LKS_PART_TEXT, LKS_PART_REASONING, LKS_PART_CALL } lks_part_kind;

typedef struct {
    lks_part_kind kind;
    size_t index, call_index; /* among all parts, and among the calls */
    lks_buffer name;          /* of a call's tool */
    lks_buffer text;          /* a call's is its arguments: at all times the start of a JSON object */
    bool is_whole;            /* a call that was cut, or that cannot be read, never becomes so */
    size_t sound_size; /* until then, the bytes of the arguments that are sure, which a brace would close */
} lks_part;

/* Starts zeroed. */
typedef struct {
    lks_buffer parts;
    size_t n_parts, n_calls;
    bool is_over;
    size_t n_told, told_bytes;
    bool is_opening_told;
} lks_reply;

typedef enum { LKS_PART_OPENS, LKS_PART_GROWS, LKS_PART_CLOSES } lks_part_change;

typedef struct {
    lks_part_change change;
    const lks_part *part; /* valid until the reply changes */
    const char *bytes;    /* that it has grown by */
    size_t size;
} lks_reply_event;

static inline lks_part *lks_part_at(const lks_reply *reply, size_t index) {
    return (lks_part *)(void *)reply->parts.data + index;
}

/* Each returns NULL if there is none, or no memory for it. */
lks_part *lks_reply_add_part(lks_reply *reply, lks_part_kind kind);
lks_part *lks_reply_last_part(const lks_reply *reply);
/* To the last part if it is of this kind, and else to a new one. */
void lks_reply_add_text(lks_reply *reply, lks_part_kind kind, const char *bytes, size_t size);
bool lks_reply_has_failed(const lks_reply *reply); /* for want of memory */

/* False once all that has happened has been told. */
bool lks_reply_next(lks_reply *reply, lks_reply_event *event);
/* The part that events have opened and not closed, or NULL. */
const lks_part *lks_reply_open_part(const lks_reply *reply);
void lks_reply_free(lks_reply *reply);

#endif
