/* daemon/text/jinja/template.h: chat templates, in the Jinja subset of docs/chat-templates.md.
 *
 * A rendering says which of its bytes came from the request, so that the tokenizer can keep them
 * from becoming control tokens. A compiled template never changes: any number of threads may
 * render it at once. Compiling and rendering each need up to 1 MiB of stack. */
#ifndef LKS_DAEMON_TEXT_JINJA_TEMPLATE_H
#define LKS_DAEMON_TEXT_JINJA_TEMPLATE_H

#include <jansson.h>
#include <stddef.h>
#include <time.h>

#include "proto/error.h"

typedef struct lks_template lks_template;

/* The bytes from start up to, but not including, end. */
typedef struct {
    size_t start, end;
} lks_template_range;

typedef struct {
    char *text; /* valid UTF-8 with a NUL after it; it may hold NUL too */
    size_t length;
    lks_template_range *untrusted; /* from the request: sorted, not empty, not touching */
    size_t n_untrusted;
} lks_rendering;

/* source is UTF-8 and is not kept. The caller owns *out, which is NULL on failure. Bad syntax is
 * LKS_EFORMAT and syntax outside the subset is LKS_EUNSUPPORTED; both name the line. */
bool lks_template_compile(lks_template **out, const char *source, size_t length, lks_error *err);

/* trusted (bos_token, eos_token, add_generation_prompt) and request (messages, tools, and each member
 * of chat_template_kwargs) are objects whose members become the template's variables. Either may be
 * NULL; they are only read. Where both have a name, trusted wins. As in transformers, `tools` and
 * `documents` are none unless given. Every string in request is untrusted, keys too, except a
 * messages[i].role that is exactly system, user, assistant, tool, developer or ipython.
 * strftime_now formats `now` in the local time zone.
 *
 * The caller frees *out, which is zeroed on failure. LKS_EINVAL means that the template refused the
 * request (the text is then that of its raise_exception), failed on it or ran past a limit;
 * LKS_EUNSUPPORTED that it reached a filter, test or method outside the subset. */
bool lks_template_render(const lks_template *compiled, const json_t *trusted, const json_t *request,
                         time_t now, lks_rendering *out, lks_error *err);

void lks_rendering_free(lks_rendering *rendering); /* Accepts a zeroed one. */
void lks_template_free(lks_template *compiled);    /* Accepts NULL. */

#endif
