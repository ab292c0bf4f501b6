/* What only a C caller can do: share a template among threads, and pass what JSON text cannot hold. */
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "daemon/text/jinja/template.h"

#ifdef __SANITIZE_ADDRESS__
enum { STACK_BYTES = 8 << 20 };
#else
enum { STACK_BYTES = 1 << 20 }; /* what template.h asks for */
#endif

static lks_template *compile(const char *source) {
    lks_template *compiled = NULL;
    assert_true(lks_template_compile(&compiled, source, strlen(source), NULL));
    return compiled;
}

typedef struct {
    const lks_template *compiled;
    json_t *request;
    lks_rendering rendering;
    lks_error err;
    pthread_t thread;
} job;

static void *run(void *data) {
    job *j = data;
    lks_template_render(j->compiled, NULL, j->request, 0, &j->rendering, &j->err);
    return NULL;
}

static void run_in_threads(job *jobs, size_t count) {
    pthread_attr_t attributes;
    assert_int_equal(pthread_attr_init(&attributes), 0);
    assert_int_equal(pthread_attr_setstacksize(&attributes, STACK_BYTES), 0);
    for (size_t i = 0; i < count; i++)
        assert_int_equal(pthread_create(&jobs[i].thread, &attributes, run, &jobs[i]), 0);
    for (size_t i = 0; i < count; i++)
        assert_int_equal(pthread_join(jobs[i].thread, NULL), 0);
    pthread_attr_destroy(&attributes);
}

static void test_threads_share_a_template(void **state) {
    (void)state;
    enum { ROUNDS = 20000 };
    lks_template *compiled = compile("{% for i in range(20000) %}{{ '<' '|' + x + '>' }}{% endfor %}");
    job jobs[4];
    for (size_t i = 0; i < LKS_COUNT(jobs); i++)
        jobs[i] = (job){.compiled = compiled, .request = json_pack("{ss#}", "x", &"abcd"[i], 1)};
    run_in_threads(jobs, LKS_COUNT(jobs));
    for (size_t i = 0; i < LKS_COUNT(jobs); i++) {
        const char want[] = {'<', '|', "abcd"[i], '>'};
        lks_rendering *got = &jobs[i].rendering;
        assert_int_equal(got->length, ROUNDS * sizeof want);
        assert_int_equal(got->n_untrusted, ROUNDS);
        for (size_t round = 0; round < ROUNDS; round++) {
            assert_memory_equal(got->text + round * sizeof want, want, sizeof want);
            assert_int_equal(got->untrusted[round].start, round * sizeof want + 2);
            assert_int_equal(got->untrusted[round].end, round * sizeof want + 3);
        }
        lks_rendering_free(got);
        json_decref(jobs[i].request);
    }
    lks_template_free(compiled);
}

/* Takes over the request. */
static void assert_refused(const char *source, json_t *request, const char *cause) {
    lks_template *compiled = compile(source);
    job j = {.compiled = compiled, .request = request};
    run_in_threads(&j, 1);
    assert_int_equal(j.err.code, LKS_EINVAL);
    assert_non_null(strstr(j.err.text, cause));
    assert_null(j.rendering.text);
    lks_template_free(compiled);
    json_decref(request);
}

static void test_endless_recursion_fits_the_stack(void **state) {
    (void)state;
    assert_refused("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", NULL, "nesting");
    assert_refused("{% macro f(a=f()) %}{% endmacro %}{{ f() }}", NULL, "nesting");
    assert_refused("{% macro f() %}{% for a in [1] if f() %}{% endfor %}{% endmacro %}{{ f() }}", NULL,
                   "nesting");
    assert_refused("{% set n = namespace() %}{% set n.a = [n] %}{{ '%s' % n }}", NULL, "nesting");
    assert_refused("{{ 'a'|map(*['map'] * 2000) }}", NULL, "nesting");
}

static void test_bad_variables_are_refused(void **state) {
    (void)state;
    json_t *deep = json_object();
    for (int i = 0; i < 2000; i++)
        deep = json_pack("{so}", "x", deep);
    assert_refused("", deep, "nesting");
    assert_refused("", json_array(), "not a JSON object");
    assert_refused("", json_pack("{so}", "x", json_string_nocheck("a\xC3")), "not valid UTF-8");
    assert_refused("{{ raise_exception('') }}", NULL, "refused the request");
}

static void test_a_source_that_is_not_utf8_is_refused(void **state) {
    (void)state;
    lks_template *compiled = NULL;
    lks_error err;
    assert_false(lks_template_compile(&compiled, "a\nb\xFF", 4, &err));
    assert_null(compiled);
    assert_int_equal(err.code, LKS_EFORMAT);
    assert_string_equal(err.text, "chat template line 2: byte 3 is not valid UTF-8");
}

static void test_an_empty_template_gives_an_empty_string(void **state) {
    (void)state;
    lks_template *compiled = compile("");
    lks_rendering rendering;
    assert_true(lks_template_render(compiled, NULL, NULL, 0, &rendering, NULL));
    assert_string_equal(rendering.text, "");
    assert_int_equal(rendering.length + rendering.n_untrusted, 0);
    lks_rendering_free(&rendering);
    lks_template_free(compiled);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_threads_share_a_template),
        cmocka_unit_test(test_endless_recursion_fits_the_stack),
        cmocka_unit_test(test_bad_variables_are_refused),
        cmocka_unit_test(test_a_source_that_is_not_utf8_is_refused),
        cmocka_unit_test(test_an_empty_template_gives_an_empty_string),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
