/* Uses liblockstep through its public header alone. Arguments: a tiny model, and the path of lockstepd, or ""
 * to let the library find it. */
#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <lockstep.h>

#include <cmocka.h>

#define CONTEXT 256
#define TOKENS 12

#define assert_ok(call)                                                                                      \
    do {                                                                                                     \
        if ((call) != LOCKSTEP_OK)                                                                           \
            fail_msg("%s: %s", #call, lockstep_error());                                                     \
    } while (0)

static const char *model, *daemon_path;
static lockstep_client *client;
static const uint32_t prompt[] = {5, 6, 7, 8};

typedef struct {
    uint32_t ids[CONTEXT];
    size_t n_ids, text_size, stop_after;
    char reason[16];
    bool has_usage;
    long accepted_drafts;
    lockstep_code code;
} heard;

static bool hear(void *context, const lockstep_event *event) {
    heard *h = context;
    size_t count = 0, size = 0;
    const uint32_t *ids = lockstep_event_ids(event, &count);
    if (lockstep_event_ids(event, NULL) != ids)
        return false;
    for (size_t i = 0; i < count && lockstep_event_choice(event) == 0; i++)
        h->ids[h->n_ids++] = ids[i];
    lockstep_event_text(event, &size);
    h->text_size += size;
    if (lockstep_event_finish_reason(event))
        snprintf(h->reason, sizeof h->reason, "%s", lockstep_event_finish_reason(event));
    h->has_usage = strstr(lockstep_event_json(event), "\"completion_tokens\"") != NULL;
    const char *accepted = strstr(lockstep_event_json(event), "\"accepted_prediction_tokens\":");
    if (accepted)
        h->accepted_drafts = strtol(strchr(accepted, ':') + 1, NULL, 10);
    return !h->stop_after || h->n_ids < h->stop_after;
}

static lockstep_code start(lockstep_client **out, const char *path) {
    lockstep_options *options = NULL;
    assert_ok(lockstep_options_new(&options));
    char context[16];
    snprintf(context, sizeof context, "%d", CONTEXT);
    assert_ok(lockstep_options_set(options, "ctx", context));
    context[0] = '\0'; /* The library has its own copy. */
    assert_ok(lockstep_options_set(options, "worker", "cpu"));
    assert_ok(lockstep_options_set(options, "threads", "1"));
    if (*daemon_path)
        assert_ok(lockstep_options_set(options, "daemon", daemon_path));
    lockstep_code code = lockstep_start(out, path, options);
    lockstep_options_free(options);
    return code;
}

static lockstep_request *greedy_request(void) {
    lockstep_request *request = NULL;
    assert_ok(lockstep_request_new(&request));
    assert_ok(lockstep_request_set_ids(request, "prompt", prompt, 4));
    assert_ok(lockstep_request_set_integer(request, "max_tokens", TOKENS));
    assert_ok(lockstep_request_set_number(request, "temperature", 0));
    assert_ok(lockstep_request_set_json(request, "ignore_eos", "true"));
    return request;
}

static void *complete(void *context) {
    lockstep_request *request = greedy_request();
    ((heard *)context)->code = lockstep_complete(client, request, hear, context);
    lockstep_request_free(request);
    return NULL;
}

static bool take_best(void *context, size_t row, const float *logits, size_t vocabulary) {
    heard *h = context;
    assert_int_equal(row, h->n_ids);
    uint32_t best = 0;
    for (uint32_t id = 1; id < vocabulary; id++)
        best = logits[id] > logits[best] ? id : best;
    h->ids[h->n_ids++] = best;
    return h->n_ids != h->stop_after;
}

static void test_greedy_tokens_are_the_best_of_the_logits(void **state) {
    (void)state;
    heard answer = {0}, best = {0}, stopped = {.stop_after = 2};
    complete(&answer);
    assert_ok(answer.code);
    assert_true(answer.n_ids == TOKENS && answer.text_size > 0 && answer.has_usage);
    assert_string_equal(answer.reason, "length");

    uint32_t all[4 + TOKENS];
    memcpy(all, prompt, sizeof prompt);
    memcpy(all + 4, answer.ids, TOKENS * sizeof *all);
    lockstep_request *request = NULL;
    assert_ok(lockstep_request_new(&request));
    assert_ok(lockstep_request_set_ids(request, "ids", all, 4 + TOKENS));
    assert_ok(lockstep_logits(client, request, take_best, &best));
    assert_int_equal(best.n_ids, 4 + TOKENS);
    assert_memory_equal(best.ids + 3, answer.ids, TOKENS * sizeof *all);
    assert_int_equal(lockstep_logits(client, request, take_best, &stopped), LOCKSTEP_CANCELLED);
    assert_int_equal(stopped.n_ids, 2);
    lockstep_request_free(request);
}

static void test_drafts_need_no_function_of_their_own(void **state) {
    (void)state;
    heard plain = {0}, drafted = {0};
    complete(&plain);
    lockstep_request *request = greedy_request();
    assert_ok(lockstep_request_set_ids(request, "draft_tokens", plain.ids, TOKENS));
    assert_ok(lockstep_request_set_integer(request, "draft_width", 3));
    assert_ok(lockstep_complete(client, request, hear, &drafted));
    assert_memory_equal(drafted.ids, plain.ids, TOKENS * sizeof *plain.ids);
    assert_true(drafted.accepted_drafts >= TOKENS / 2);
    lockstep_request_free(request);
}

static void test_threads_share_a_client(void **state) {
    (void)state;
    pthread_t threads[4];
    heard answers[4] = {0};
    for (size_t i = 0; i < 4; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, complete, &answers[i]), 0);
    for (size_t i = 0; i < 4; i++) {
        pthread_join(threads[i], NULL);
        assert_true(answers[i].code == LOCKSTEP_OK && answers[i].n_ids == TOKENS);
        assert_memory_equal(answers[i].ids, answers[0].ids, sizeof answers[0].ids);
    }
}

static void test_chat(void **state) {
    (void)state;
    lockstep_request *request = NULL;
    assert_ok(lockstep_request_new(&request));
    assert_ok(lockstep_request_add_message(request, "user", "h\xC3\xA9llo"));
    assert_int_equal(lockstep_request_add_message(request, "user", "\xFF"), LOCKSTEP_INVALID);
    assert_ok(lockstep_request_set_integer(request, "seed", INT64_MAX));
    assert_ok(lockstep_request_set_integer(request, "max_tokens", TOKENS));
    heard first = {0}, second = {0};
    assert_ok(lockstep_chat(client, request, hear, &first));
    assert_ok(lockstep_chat(client, request, hear, &second));
    assert_true(first.n_ids > 0 && *first.reason);
    assert_memory_equal(first.ids, second.ids, sizeof first.ids);
    lockstep_request_free(request);
}

static long status_number(const char *key) {
    char *status = NULL;
    assert_ok(lockstep_status(client, &status));
    const char *at = strstr(strstr(status, "\"workers\""), key);
    assert_non_null(at);
    long number = strtol(at + strlen(key), NULL, 10);
    lockstep_free(status);
    return number;
}

static void *cancel_soon(void *request) {
    usleep(50000);
    lockstep_request_cancel(request);
    return NULL;
}

static void test_cancellation(void **state) {
    (void)state;
    lockstep_request *request = greedy_request();
    heard h = {.stop_after = 3};
    assert_int_equal(lockstep_complete(client, request, hear, &h), LOCKSTEP_CANCELLED);
    assert_int_equal(h.n_ids, 3);

    /* With the worker halted no event comes, so only the other thread can end the call. */
    pid_t worker = (pid_t)status_number("\"pid\":");
    assert_true(worker > 1 && kill(worker, SIGSTOP) == 0);
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, cancel_soon, request), 0);
    h = (heard){0};
    lockstep_code code = lockstep_complete(client, request, hear, &h);
    pthread_join(thread, NULL);
    kill(worker, SIGCONT);
    assert_int_equal(code, LOCKSTEP_CANCELLED);
    assert_int_equal(lockstep_complete(client, request, hear, &h), LOCKSTEP_CANCELLED);
    assert_int_equal(h.n_ids, 0);
    lockstep_request_free(request);
    complete(&h);
    assert_true(h.code == LOCKSTEP_OK && h.n_ids == TOKENS);
}

static void test_tokenize_and_a_raw_call(void **state) {
    (void)state;
    uint32_t *ids = NULL;
    size_t count = 0;
    assert_ok(lockstep_tokenize(client, "Z\0Zignored", 3, false, &ids, &count));
    assert_int_equal(count, 3);
    char body[64], *reply = NULL;
    snprintf(body, sizeof body, "{\"tokens\": [%u, %u]}", ids[0], ids[2]);
    lockstep_free(ids);
    assert_int_equal(lockstep_tokenize(NULL, "Z", 1, false, &ids, &count), LOCKSTEP_INVALID);
    assert_true(!ids && count == 0);
    assert_ok(lockstep_call(client, "/detokenize", body, &reply));
    assert_non_null(strstr(reply, "\"ZZ\""));
    lockstep_free(reply);
    assert_int_equal(lockstep_call(client, "/nowhere", NULL, &reply), LOCKSTEP_INVALID);
    assert_null(reply);
    const char *binary = "{\"format\": \"f32\", \"sequences\": [{\"ids\": [5, 6, 7, 8, 9, 10, 11, 12], "
                         "\"prompt_rows\": true}]}";
    assert_int_equal(lockstep_call(client, "/lockstep/logits", binary, &reply), LOCKSTEP_UNSUPPORTED);
    assert_null(reply);
    assert_int_equal(lockstep_call(client, "health", NULL, &reply), LOCKSTEP_INVALID);
}

static void test_failures_have_codes_and_causes(void **state) {
    (void)state;
    lockstep_request *request = greedy_request();
    static const uint32_t too_many[CONTEXT + 1];
    assert_ok(lockstep_request_set_ids(request, "prompt", too_many, CONTEXT + 1));
    assert_int_equal(lockstep_complete(client, request, hear, &(heard){0}), LOCKSTEP_CONTEXT_FULL);
    assert_non_null(strstr(lockstep_error(), "257"));
    assert_int_equal(lockstep_request_set_json(request, "stop", "[oops"), LOCKSTEP_INVALID);
    assert_int_equal(lockstep_request_set_number(request, "top_p", NAN), LOCKSTEP_INVALID);
    assert_int_equal(lockstep_request_set_text(request, "prompt", "a\xC3"), LOCKSTEP_INVALID);
    assert_int_equal(lockstep_chat(NULL, request, hear, NULL), LOCKSTEP_INVALID);
    lockstep_request_free(request);

    lockstep_options *options = NULL;
    assert_ok(lockstep_options_new(&options));
    assert_int_equal(lockstep_options_set(options, "colour", "red"), LOCKSTEP_INVALID);
    assert_int_equal(lockstep_options_set(options, "port", "0"), LOCKSTEP_INVALID);
    assert_int_equal(lockstep_options_set(options, "socket", "s"), LOCKSTEP_INVALID);
    assert_ok(lockstep_options_set(options, "api-key", "sesame"));
    assert_ok(lockstep_options_set(options, "log-level", "error"));
    assert_int_equal(lockstep_options_set(options, "ctx", "many"), LOCKSTEP_INVALID);
    assert_ok(lockstep_options_set(options, "daemon", "./no-such-daemon"));
    lockstep_client *other = client;
    assert_int_equal(lockstep_start(&other, model, options), LOCKSTEP_IO);
    assert_null(other);
    assert_ok(lockstep_options_set(options, "kv-dir-size", "1G"));
    assert_int_equal(lockstep_start(&other, model, options), LOCKSTEP_INVALID);
    assert_string_equal(lockstep_error(), "--kv-dir-size needs --kv-dir");
    lockstep_options_free(options);
    assert_int_not_equal(start(&other, "no-such-model.gguf"), LOCKSTEP_OK);
    assert_non_null(strstr(lockstep_error(), "no-such-model.gguf"));
    assert_int_equal(lockstep_connect(&other, "./no-such-socket", NULL), LOCKSTEP_UNAVAILABLE);
}

static void test_closing_a_connection_leaves_the_daemon(void **state) {
    (void)state;
    char *status = NULL, path[108];
    assert_ok(lockstep_status(client, &status));
    assert_int_equal(sscanf(strstr(status, "\"socket\""), "\"socket\":\"%107[^\"]", path), 1);
    lockstep_free(status);
    lockstep_client *guest = NULL;
    assert_ok(lockstep_connect(&guest, path, NULL));
    lockstep_close(guest);
    assert_int_equal(status_number("\"restarts\":"), 0);
}

static int set_up(void **state) {
    (void)state;
    assert_ok(start(&client, model));
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    lockstep_close(client);
    lockstep_close(NULL);
    return 0;
}

int main(int argc, char **argv) {
    if (argc != 3 || !*lockstep_version())
        return 2;
    model = argv[1];
    daemon_path = argv[2];
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_greedy_tokens_are_the_best_of_the_logits),
        cmocka_unit_test(test_drafts_need_no_function_of_their_own),
        cmocka_unit_test(test_threads_share_a_client),
        cmocka_unit_test(test_chat),
        cmocka_unit_test(test_cancellation),
        cmocka_unit_test(test_tokenize_and_a_raw_call),
        cmocka_unit_test(test_failures_have_codes_and_causes),
        cmocka_unit_test(test_closing_a_connection_leaves_the_daemon),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
