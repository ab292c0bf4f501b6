/* daemon/api/problem.h: why a request failed, and the reply that says so. */
#ifndef LKS_DAEMON_API_PROBLEM_H
#define LKS_DAEMON_API_PROBLEM_H

#include "daemon/http/server.h"
#include "proto/buffer.h"
#include "proto/error.h"

#define LKS_RETRY_HEADER "Retry-After: 1\r\n"

typedef struct {
    lks_error error;
    const char *param;        /* the field at fault, a string literal, or NULL */
    int status;               /* 0: the one that fits error.code */
    size_t n_prompt, context; /* with LKS_ECONTEXT */
} lks_problem;

/* Each fills in the problem and yields false. */
#define lks_blame(problem, field, code, ...)                                                                 \
    ((problem)->param = (field), lks_fail(&(problem)->error, code, __VA_ARGS__))
#define lks_invalid(problem, field, ...) lks_blame(problem, field, LKS_EINVAL, __VA_ARGS__)
#define lks_no_memory(problem) lks_blame(problem, NULL, LKS_ENOMEM, "out of memory for the request")

/* In OpenAI's form, and in Anthropic's. A reply takes the second under /v1/messages. */
void lks_write_problem(lks_buffer *out, const lks_problem *problem);
void lks_write_anthropic_problem(lks_buffer *out, const lks_problem *problem);
const char *lks_problem_code(const lks_problem *problem);
void lks_reply_problem(lks_http_exchange *exchange, const lks_problem *problem);
/* For failures of HTTP itself. `headers` are added to the reply's. */
void lks_reply_status(lks_http_exchange *exchange, int status, const char *headers, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
/* Sends the body with status 200, and frees it. */
void lks_reply_json(lks_http_exchange *exchange, lks_buffer *body);

#endif
