#include "daemon/text/reply/reply.h"

lks_part *lks_reply_last_part(const lks_reply *reply) {
    return reply->n_parts > 0 ? lks_part_at(reply, reply->n_parts - 1) : NULL;
}

bool lks_reply_has_failed(const lks_reply *reply) {
    const lks_part *last = lks_reply_last_part(reply);
    return reply->parts.failed || (last && (last->text.failed || last->name.failed));
}

lks_part *lks_reply_add_part(lks_reply *reply, lks_part_kind kind) {
    const lks_part part = {.kind = kind, .index = reply->n_parts, .call_index = reply->n_calls};
    if (lks_reply_has_failed(reply) || !lks_buffer_append(&reply->parts, &part, sizeof part))
        return NULL;
    reply->n_calls += kind == LKS_PART_CALL;
    return lks_part_at(reply, reply->n_parts++);
}

void lks_reply_add_text(lks_reply *reply, lks_part_kind kind, const char *bytes, size_t size) {
    lks_part *part = lks_reply_last_part(reply);
    if (size > 0 && ((part && part->kind == kind) || (part = lks_reply_add_part(reply, kind))))
        lks_buffer_append(&part->text, bytes, size);
}

bool lks_reply_next(lks_reply *reply, lks_reply_event *event) {
    if (reply->n_told == reply->n_parts)
        return false;
    const lks_part *part = lks_part_at(reply, reply->n_told);
    *event = (lks_reply_event){LKS_PART_OPENS, part, "", 0};
    if (!reply->is_opening_told)
        return reply->is_opening_told = true;
    if (reply->told_bytes < part->text.size) {
        *event = (lks_reply_event){LKS_PART_GROWS, part, part->text.data + reply->told_bytes,
                                   part->text.size - reply->told_bytes};
        reply->told_bytes = part->text.size;
        return true;
    }
    if (!reply->is_over && !part->is_whole && reply->n_told + 1 == reply->n_parts)
        return false;
    event->change = LKS_PART_CLOSES;
    reply->n_told++, reply->told_bytes = 0, reply->is_opening_told = false;
    return true;
}

const lks_part *lks_reply_open_part(const lks_reply *reply) {
    return reply->is_opening_told ? lks_part_at(reply, reply->n_told) : NULL;
}

void lks_reply_free(lks_reply *reply) {
    for (size_t i = 0; i < reply->n_parts; i++) {
        lks_buffer_free(&lks_part_at(reply, i)->name);
        lks_buffer_free(&lks_part_at(reply, i)->text);
    }
    lks_buffer_free(&reply->parts);
    *reply = (lks_reply){0};
}
