#include "daemon/api/problem.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "daemon/text/json_write.h"

static int status_of(const lks_problem *problem) {
    if (problem->status != 0)
        return problem->status;
    switch (problem->error.code) {
    case LKS_EINVAL:
    case LKS_EUNSUPPORTED:
    case LKS_ECONTEXT:
        return 400;
    case LKS_ENOMEM:
    case LKS_EUNAVAILABLE:
        return 503;
    default:
        return 500;
    }
}

const char *lks_problem_code(const lks_problem *problem) {
    static const struct {
        int status;
        const char *code;
    } codes[] = {{400, "invalid_request"}, {401, "invalid_api_key"},    {403, "forbidden"},
                 {404, "not_found"},       {405, "method_not_allowed"}, {408, "timeout"},
                 {413, "too_large"},       {431, "too_large"},          {503, "unavailable"}};
    if (problem->error.code == LKS_ECONTEXT)
        return "context_length_exceeded";
    if (problem->error.code == LKS_EUNSUPPORTED)
        return "unsupported";
    for (size_t i = 0; i < LKS_COUNT(codes); i++)
        if (codes[i].status == status_of(problem))
            return codes[i].code;
    return "internal_error";
}

void lks_write_problem(lks_buffer *out, const lks_problem *problem) {
    lks_buffer_puts(out, "{\"error\":{\"message\":");
    lks_write_text(out, problem->error.text);
    lks_buffer_printf(out, ",\"type\":\"%s\",\"param\":",
                      status_of(problem) < 500 ? "invalid_request_error" : "server_error");
    lks_write_text(out, problem->param);
    lks_buffer_printf(out, ",\"code\":\"%s\"}}", lks_problem_code(problem));
}

/* Claude Code knows an overflow by these very words. */
void lks_write_anthropic_problem(lks_buffer *out, const lks_problem *problem) {
    static const struct {
        int status;
        const char *type;
    } types[] = {{401, "authentication_error"}, {403, "permission_error"}, {404, "not_found_error"},
                 {413, "request_too_large"},    {500, "api_error"},        {503, "overloaded_error"}};
    const char *type = "invalid_request_error";
    for (size_t i = 0; i < LKS_COUNT(types); i++)
        type = types[i].status == status_of(problem) ? types[i].type : type;
    lks_buffer_printf(out, "{\"type\":\"error\",\"error\":{\"type\":\"%s\",\"message\":", type);
    if (problem->context > 0)
        lks_buffer_printf(
            out, "\"prompt is too long: %zu tokens > %zu maximum (the context holds %zu, with the reply)\"",
            problem->n_prompt, problem->context - (problem->n_prompt == problem->context), problem->context);
    else
        lks_write_text(out, problem->error.text);
    lks_buffer_puts(out, "}}");
}

static void send_json(lks_http_exchange *exchange, int status, const char *extra_headers, lks_buffer *body) {
    char headers[200];
    snprintf(headers, sizeof headers, "Content-Type: application/json\r\n%s", extra_headers);
    if (lks_buffer_puts(body, "\n"))
        lks_http_respond(exchange, status, headers, body->data, body->size);
    else
        lks_http_respond(exchange, 503, "", NULL, 0);
    lks_buffer_free(body);
}

static void send_problem(lks_http_exchange *exchange, const lks_problem *problem, const char *headers) {
    lks_buffer body = {0};
    bool is_anthropic = strncmp(lks_http_path(exchange), "/v1/messages", strlen("/v1/messages")) == 0;
    (is_anthropic ? lks_write_anthropic_problem : lks_write_problem)(&body, problem);
    lks_http_note(exchange, " error: %s", problem->error.text);
    send_json(exchange, status_of(problem), headers, &body);
}

void lks_reply_problem(lks_http_exchange *exchange, const lks_problem *problem) {
    send_problem(exchange, problem, "");
}

void lks_reply_status(lks_http_exchange *exchange, int status, const char *headers, const char *format, ...) {
    lks_problem problem = {.status = status};
    va_list args;
    va_start(args, format);
    vsnprintf(problem.error.text, sizeof problem.error.text, format, args);
    va_end(args);
    lks_error_set(&problem.error, LKS_EINVAL, "%s", problem.error.text); /* makes it one clean line */
    send_problem(exchange, &problem, headers);
}

void lks_reply_json(lks_http_exchange *exchange, lks_buffer *body) {
    send_json(exchange, 200, "", body);
}
