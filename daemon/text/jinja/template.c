#include "daemon/text/jinja/template.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/text/jinja/evaluator.h"
#include "daemon/text/jinja/variables.h"

/* A rendering's budgets start here and grow with its variables. The depths keep to 1 MiB of stack. */
enum {
    BASE_STEPS = 100 * 1000 * 1000,
    BASE_MEMORY = 128 << 20,
    SYNTAX_DEPTH = 200,
    RENDER_DEPTH = 1500,
    LARGEST_SOURCE = 1 << 20,
};

struct lks_template {
    jcontext context; /* owns the tree */
    const jnode *root;
};

typedef struct {
    lks_template *compiled;
    const char *source;
    size_t length;
} compile_job;

static void compile(jcontext *c, void *data) {
    const compile_job *job = data;
    if (job->length > LARGEST_SOURCE)
        lks_j_unsupported(c, "%zu bytes is past the limit of %d", job->length, LARGEST_SOURCE);
    job->compiled->root = lks_j_parse(c, job->source, job->length);
}

bool lks_template_compile(lks_template **out, const char *source, size_t length, lks_error *err) {
    *out = NULL;
    lks_template *compiled = calloc(1, sizeof *compiled);
    if (!compiled)
        return lks_fail(err, LKS_ENOMEM, "chat template: no host memory");
    compiled->context = (jcontext){.memory_limit = BASE_MEMORY,
                                   .step_limit = BASE_STEPS,
                                   .depth_limit = SYNTAX_DEPTH,
                                   .limit_code = LKS_EUNSUPPORTED};
    if (!lks_j_protect(&compiled->context, compile, &(compile_job){compiled, source, length}, err)) {
        lks_template_free(compiled);
        return false;
    }
    *out = compiled;
    return true;
}

void lks_template_free(lks_template *compiled) {
    if (compiled)
        lks_j_context_free(&compiled->context);
    free(compiled);
}

typedef struct {
    const jnode *root;
    const json_t *trusted, *request;
    lks_rendering *out;
} render_job;

/* Counts the runs of untrusted bytes, and stores them unless ranges is NULL. */
static size_t find_ranges(const lks_buffer *marks, lks_template_range *ranges) {
    size_t count = 0;
    for (size_t end = 0; end < marks->size; count++) {
        const char *first = memchr(marks->data + end, 1, marks->size - end);
        if (!first)
            break;
        size_t start = (size_t)(first - marks->data);
        end = start + strlen(first); /* a NUL follows the last mark */
        if (ranges)
            ranges[count] = (lks_template_range){start, end};
    }
    return count;
}

static void render(jcontext *c, void *data) {
    const render_job *job = data;
    const jscope *scope = lks_j_scope(c, NULL);
    lks_j_import_variables(c, scope->variables, job->trusted, job->request);
    lks_j_execute(c, scope, job->root);

    lks_rendering *out = job->out;
    out->n_untrusted = find_ranges(&c->marks, NULL);
    lks_j_need_memory(c, out->n_untrusted, sizeof *out->untrusted);
    out->untrusted = calloc(out->n_untrusted + 1, sizeof *out->untrusted);
    out->length = c->output.size;
    out->text = c->output.data ? c->output.data : strdup("");
    c->output = (lks_buffer){0};
    if (!out->untrusted || !out->text)
        lks_j_fail(c, LKS_ENOMEM, "no host memory for the result");
    find_ranges(&c->marks, out->untrusted);
}

bool lks_template_render(const lks_template *compiled, const json_t *trusted, const json_t *request,
                         time_t now, lks_rendering *out, lks_error *err) {
    jcontext context = {.memory_limit = BASE_MEMORY,
                        .step_limit = BASE_STEPS,
                        .depth_limit = RENDER_DEPTH,
                        .limit_code = LKS_EINVAL,
                        .now = now};
    *out = (lks_rendering){0};
    bool rendered =
        lks_j_protect(&context, render, &(render_job){compiled->root, trusted, request, out}, err);
    lks_j_context_free(&context);
    if (!rendered)
        lks_rendering_free(out);
    return rendered;
}

void lks_rendering_free(lks_rendering *rendering) {
    free(rendering->text);
    free(rendering->untrusted);
    *rendering = (lks_rendering){0};
}
