/* daemon/api/writing.h: what the dialects share in writing a reply. */
#ifndef LKS_DAEMON_API_WRITING_H
#define LKS_DAEMON_API_WRITING_H

#include "daemon/api/call.h"

/* The last header keeps nginx from buffering the stream. */
#define LKS_EVENT_HEADERS                                                                                    \
    "Content-Type: text/event-stream\r\nCache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"

/* A named event whose data is an object of that type. Its other members go between the two, and in `rest`. */
void lks_open_event(lks_call *call, const char *type);
void lks_close_event(lks_call *call, const char *rest);
/* As a JSON string. */
void lks_write_part_id(lks_buffer *out, const char *prefix, const lks_choice *choice, const lks_part *part);

/* As in lks_dialogue, or NULL for a plain function. */
const json_t *lks_origin_of(const lks_task *task, const lks_part *call);
bool lks_is_custom_call(const lks_task *task, const lks_part *part);
/* A call's arguments as a JSON object, which has only the sure ones if the call is not whole. */
void lks_write_whole_arguments(lks_buffer *out, const lks_part *call);
/* The free text of a call to a custom tool, as a JSON string. */
void lks_write_custom_input(lks_buffer *out, const lks_part *call);

#endif
