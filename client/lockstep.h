/* lockstep.h: the C interface to a Lockstep daemon. The manual is docs/library.md.
 *
 * Handles are opaque and settings go by name, so a program built against one release runs with later ones.
 * Strings are UTF-8 and are copied. Calls block. Any number of threads may share a client; options and
 * requests must not change while a call uses them. Nothing here installs a signal handler or exits. */
#ifndef LOCKSTEP_H
#define LOCKSTEP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later releases may add codes: treat any that is not LOCKSTEP_OK as a failure. */
typedef enum {
    LOCKSTEP_OK = 0,
    LOCKSTEP_INVALID = 1,      /* a bad argument, request or API key */
    LOCKSTEP_NO_MEMORY = 2,    /* on the host or the device */
    LOCKSTEP_IO = 3,           /* a file or a connection failed */
    LOCKSTEP_DAMAGED = 4,      /* a model file or a reply cannot be read */
    LOCKSTEP_UNSUPPORTED = 5,  /* valid input that Lockstep cannot run */
    LOCKSTEP_CONTEXT_FULL = 6, /* the prompt does not fit the context */
    LOCKSTEP_DEVICE = 7,       /* a device is missing or has failed */
    LOCKSTEP_UNAVAILABLE = 8,  /* the daemon is loading, stopping or gone */
    LOCKSTEP_CANCELLED = 9,
    LOCKSTEP_INTERNAL = 10
} lockstep_code;

typedef struct lockstep_options lockstep_options;
typedef struct lockstep_client lockstep_client;
typedef struct lockstep_request lockstep_request;
typedef struct lockstep_event lockstep_event;

const char *lockstep_version(void);
/* One line about this thread's latest failure, valid until its next. */
const char *lockstep_error(void);
/* For the strings and arrays that calls hand over. This and every other release function accepts NULL. */
void lockstep_free(void *memory);

/* ---- Clients ---- */

lockstep_code lockstep_options_new(lockstep_options **out);
/* name is an engine flag without its dashes ("ctx", "worker"), "api-key", or "daemon", the path of lockstepd.
 */
lockstep_code lockstep_options_set(lockstep_options *options, const char *name, const char *value);
void lockstep_options_free(lockstep_options *options);

/* Reaches a running daemon at a socket's path or http://HOST:PORT; NULL is the default socket. options may be
 * NULL, and only its "api-key" applies. */
lockstep_code lockstep_connect(lockstep_client **out, const char *address, const lockstep_options *options);
/* Starts a private daemon on a GGUF file or a Hugging Face folder, and waits for the model to load. The
 * daemon ends with lockstep_close, or with this process. options may be NULL. */
lockstep_code lockstep_start(lockstep_client **out, const char *model_path, const lockstep_options *options);
/* No call may be using the client. */
void lockstep_close(lockstep_client *client);

/* ---- Requests: the fields of an HTTP body (docs/http.md). A request may be sent many times. ---- */

lockstep_code lockstep_request_new(lockstep_request **out);
lockstep_code lockstep_request_add_message(lockstep_request *request, const char *role, const char *content);
lockstep_code lockstep_request_set_text(lockstep_request *request, const char *field, const char *text);
lockstep_code lockstep_request_set_integer(lockstep_request *request, const char *field, int64_t value);
lockstep_code lockstep_request_set_number(lockstep_request *request, const char *field, double value);
lockstep_code lockstep_request_set_ids(lockstep_request *request, const char *field, const uint32_t *ids,
                                       size_t count);
/* For any other value, such as "true" or "[\"END\"]". */
lockstep_code lockstep_request_set_json(lockstep_request *request, const char *field, const char *json);
/* Makes every call with this request, now or later, return LOCKSTEP_CANCELLED. Safe from any thread and from
 * a signal handler. */
void lockstep_request_cancel(lockstep_request *request);
void lockstep_request_free(lockstep_request *request);

/* ---- Generation ---- */

/* Returns false to cancel. The event, and all that it yields, is valid only during the call. */
typedef bool (*lockstep_on_event)(void *context, const lockstep_event *event);

/* Answers the request's messages. */
lockstep_code lockstep_chat(lockstep_client *client, const lockstep_request *request,
                            lockstep_on_event on_event, void *context);
/* Continues the request's "prompt", which is text or ids. */
lockstep_code lockstep_complete(lockstep_client *client, const lockstep_request *request,
                                lockstep_on_event on_event, void *context);

/* New text, often one token's and possibly empty. It ends in a NUL but may hold others. size may be NULL. */
const char *lockstep_event_text(const lockstep_event *event, size_t *size);
/* Likewise, new reasoning. It and tool calls stay in the text unless the request has "raw_reply": false. */
const char *lockstep_event_reasoning(const lockstep_event *event, size_t *size);
/* The ids generated since the choice's last event. count may be NULL. */
const uint32_t *lockstep_event_ids(const lockstep_event *event, size_t *count);
uint32_t lockstep_event_choice(const lockstep_event *event);
/* NULL, but for a choice's last event: then "stop", "length" or "tool_calls". */
const char *lockstep_event_finish_reason(const lockstep_event *event);
/* The whole chunk, with any logprobs and tool calls. The last event of a call has only "usage". */
const char *lockstep_event_json(const lockstep_event *event);

/* ---- Tokens and logits ---- */

/* With add_special, the model's BOS comes first. The caller frees *ids, which is NULL on failure. */
lockstep_code lockstep_tokenize(lockstep_client *client, const char *text, size_t size, bool add_special,
                                uint32_t **ids, size_t *count);

/* logits[vocabulary] follow ids[0..row], and are valid only during the call. Returns false to cancel. */
typedef bool (*lockstep_on_logits)(void *context, size_t row, const float *logits, size_t vocabulary);

/* Reports the row after each of the request's "ids", in order. */
lockstep_code lockstep_logits(lockstep_client *client, const lockstep_request *request,
                              lockstep_on_logits on_logits, void *context);

/* ---- Everything else ---- */

/* The reply of /lockstep/status. The caller frees *json. */
lockstep_code lockstep_status(lockstep_client *client, char **json);
/* POSTs the JSON `body` to a route such as "/detokenize", or GETs it if body is NULL. The caller frees
 * *reply, which is NULL on failure. A reply that holds a NUL, as binary logits may, is LOCKSTEP_UNSUPPORTED.
 */
lockstep_code lockstep_call(lockstep_client *client, const char *route, const char *body, char **reply);

#ifdef __cplusplus
}
#endif
#endif
