/* Sections: a template, and a request's variables as JSON. Without those, it gets a fixed set. */
#include <stdlib.h>
#include <string.h>

#include "daemon/text/jinja/context.h"
#include "daemon/text/jinja/template.h"
#include "daemon/text/json_parse.h"
#include "tests/fuzz/fuzz.h"

bool __real_lks_j_protect(jcontext *c, void (*work)(jcontext *, void *), void *data, lks_error *err);
bool __wrap_lks_j_protect(jcontext *c, void (*work)(jcontext *, void *), void *data, lks_error *err);

/* With small budgets a runaway ends at once. So libFuzzer's limits of time and memory find work that the
 * interpreter does not count. */
bool __wrap_lks_j_protect(jcontext *c, void (*work)(jcontext *, void *), void *data, lks_error *err) {
    c->step_limit = 100000;
    c->memory_limit = 1 << 20;
    return __real_lks_j_protect(c, work, data, err);
}

static void check_rendering(const lks_rendering *rendering) {
    CHECK(is_utf8(rendering->text, rendering->length) && rendering->text[rendering->length] == '\0');
    for (size_t i = 0; i < rendering->n_untrusted; i++) {
        lks_template_range range = rendering->untrusted[i];
        CHECK(range.start < range.end && range.end <= rendering->length);
        CHECK(i == 0 || rendering->untrusted[i - 1].end < range.start);
    }
}

static void render(const lks_template *compiled, span variables) {
    static const char fixed[] =
        "{\"s\": \"aé😀b\", \"l\": [3, 1.5, 2], \"d\": {\"b\": 1, \"a\": {\"c\": [null]}},"
        "\"people\": [{\"name\": \"bo\", \"age\": 9}, {\"name\": \"Al\"}],"
        "\"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}]}";
    static json_t *trusted, *fallback;
    if (!trusted) {
        trusted =
            json_pack("{ss ss sb}", "bos_token", "<s>", "eos_token", "</s>", "add_generation_prompt", 1);
        fallback = json_loads(fixed, 0, NULL);
    }
    json_t *given = lks_parse_json(variables.data, variables.size, NULL);
    lks_rendering rendering;
    lks_error err = {0};
    if (accepted(lks_template_render(compiled, trusted, json_is_object(given) ? given : fallback, 1700000000,
                                     &rendering, &err),
                 &err))
        check_rendering(&rendering);
    lks_rendering_free(&rendering);
    json_decref(given);
}

static void run(span input) {
    span source = take_section(&input);
    char *exact = exact_copy(source);
    lks_template *compiled = NULL;
    lks_error err = {0};
    bool is_compiled = lks_template_compile(&compiled, exact, source.size, &err);
    free(exact); /* a compiled template may not point into it */
    if (accepted(is_compiled, &err))
        render(compiled, input);
    lks_template_free(compiled);
}

const fuzz_target jinja_target = {"jinja", .run = run};
