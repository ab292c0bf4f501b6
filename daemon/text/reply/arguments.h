/* daemon/text/reply/arguments.h: writes a call's arguments as a JSON object, whatever the model wrote. A
 * value gets the type that the tool declares. Strings go out as they come, and other values once they end. */
#ifndef LKS_DAEMON_TEXT_REPLY_ARGUMENTS_H
#define LKS_DAEMON_TEXT_REPLY_ARGUMENTS_H

#include "daemon/text/grammar/types.h"
#include "daemon/text/reply/reply.h"

/* What the model said of a value's type. */
typedef enum { LKS_SAID_STRING, LKS_SAID_JSON, LKS_SAID_NOTHING } lks_value_claim;

/* Starts zeroed. */
typedef struct {
    lks_part *call; /* NULL between calls */
    const json_t *schema;
    lks_buffer name, value;
    unsigned types;
    lks_value_claim claim;
    bool is_constrained; /* so JSON is valid even if jansson refuses it, as it does a NUL in a key */
    bool is_in_value, is_streaming;
} lks_arguments;

/* schema is that of the tool's parameters, or NULL. The part may not move until the arguments are closed. */
void lks_arguments_open(lks_arguments *arguments, lks_part *call, const json_t *schema);
void lks_arguments_begin_value(lks_arguments *arguments, const char *name, size_t size,
                               lks_value_claim claim);
/* Whole characters. */
void lks_arguments_add(lks_arguments *arguments, const char *bytes, size_t size);
void lks_arguments_end_value(lks_arguments *arguments);
void lks_arguments_close(lks_arguments *arguments); /* Within a value, it abandons them. */
/* Leaves the object open, so that no client runs a call whose values may be wrong. */
void lks_arguments_abandon(lks_arguments *arguments);
void lks_arguments_free(lks_arguments *arguments);

/* Whether a value of these types is bare text where the model cannot say what it is. */
bool lks_is_written_as_text(unsigned types);

#endif
