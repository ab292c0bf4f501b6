/* Renders templates for the Python tests: a JSON job on each line in, a JSON result on each line out.
 * A job has `template`, `trusted`, `request` and `now`. */
#include <stdio.h>
#include <stdlib.h>

#include "daemon/text/jinja/template.h"

static json_t *describe_failure(const lks_error *err) {
    const char *code = "other";
    if (err->code == LKS_EINVAL)
        code = "invalid";
    else if (err->code == LKS_EFORMAT)
        code = "syntax";
    else if (err->code == LKS_EUNSUPPORTED)
        code = "unsupported";
    return json_pack("{ss ss}", "code", code, "error", err->text);
}

static json_t *describe(const lks_rendering *rendering, double seconds) {
    json_t *ranges = json_array();
    for (size_t i = 0; i < rendering->n_untrusted; i++) {
        lks_template_range range = rendering->untrusted[i];
        json_array_append_new(ranges, json_pack("[II]", (json_int_t)range.start, (json_int_t)range.end));
    }
    return json_pack("{ss% so sf}", "text", rendering->text, rendering->length, "ranges", ranges, "seconds",
                     seconds);
}

static json_t *run(const json_t *job) {
    const json_t *source = json_object_get(job, "template");
    lks_template *compiled = NULL;
    lks_rendering rendering = {0};
    lks_error err;
    clock_t start = clock();
    bool ok = lks_template_compile(&compiled, json_string_value(source), json_string_length(source), &err) &&
              lks_template_render(compiled, json_object_get(job, "trusted"), json_object_get(job, "request"),
                                  json_integer_value(json_object_get(job, "now")), &rendering, &err);
    json_t *result =
        ok ? describe(&rendering, (double)(clock() - start) / CLOCKS_PER_SEC) : describe_failure(&err);
    lks_rendering_free(&rendering);
    lks_template_free(compiled);
    return result;
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    bool ok = true;
    for (ssize_t size = 0; ok && (size = getline(&line, &capacity, stdin)) > 0;) {
        json_error_t problem;
        json_t *job = json_loadb(line, (size_t)size, JSON_ALLOW_NUL, &problem);
        if (!job)
            fprintf(stderr, "bad job: %s\n", problem.text);
        json_t *result = job ? run(job) : NULL;
        char *reply = json_dumps(result, JSON_COMPACT);
        ok = reply && puts(reply) >= 0 && fflush(stdout) == 0;
        free(reply);
        json_decref(result);
        json_decref(job);
    }
    free(line);
    return !ok;
}
