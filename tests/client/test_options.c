#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

#include "proto/option_table.h"
#include "proto/paths.h"
#include "proto/private.h"

#define MAX_ARGUMENTS 40

typedef const char *arguments[MAX_ARGUMENTS];

static bool parse(lks_options *options, lks_command command, const char *const *words, lks_error *err) {
    char *argv[MAX_ARGUMENTS + 1] = {"program"};
    int argc = 1;
    for (; words[argc - 1]; argc++)
        argv[argc] = (char *)words[argc - 1];
    return lks_options_parse(options, command, argc, argv, err);
}

static lks_options parsed(const char *const *words) {
    lks_options options;
    lks_error err;
    if (!parse(&options, LKS_COMMAND_NONE, words, &err))
        fail_msg("%s", err.text);
    return options;
}

static void test_flags_stand_anywhere(void **state) {
    (void)state;
    static const arguments orders[] = {
        {"run", "m", "p", "--ctx", "64", "--seed=0"},
        {"run", "--ctx=64", "m", "--seed", "0", "p"},
        {"--seed", "0", "--ctx", "8", "--ctx", "64", "run", "--", "m", "p"},
    };
    for (size_t i = 0; i < LKS_COUNT(orders); i++) {
        lks_options options = parsed(orders[i]);
        assert_int_equal(options.command, LKS_COMMAND_RUN);
        assert_string_equal(options.model, "m");
        assert_string_equal(options.prompt, "p");
        assert_int_equal(options.ctx, 64);
        assert_int_equal(options.seed, 0);
        assert_true(lks_options_given(&options, "seed"));
        assert_false(lks_options_given(&options, "top-k"));
    }
}

static void test_text_that_looks_like_a_flag(void **state) {
    (void)state;
    assert_string_equal(parsed((arguments){"run", "m", "--", "--help"}).prompt, "--help");
    assert_string_equal(parsed((arguments){"run", "m", "-5 plus 3?"}).prompt, "-5 plus 3?");
    assert_string_equal(parsed((arguments){"run", "m", "--system=--a=b"}).system, "--a=b");
    assert_string_equal(parsed((arguments){"run", "m", "--system", "-- be brief"}).system, "-- be brief");
    assert_string_equal(parsed((arguments){"run", "m", "--system="}).system, "");
    assert_string_equal(parsed((arguments){"logits", "m", "--ids", "-", "--out", "o"}).ids, "-");
    assert_string_equal(parsed((arguments){"run", "--connect", "s", "p"}).prompt, "p");
}

static void test_lists_and_spellings(void **state) {
    (void)state;
    lks_options options = parsed((arguments){"bench", "m", "--depth", "0, 8K", "--quant", "Q8_0",
                                             "--worker=cuda", "--worker", "cuda:3", "--worker", "cpu"});
    assert_int_equal(options.depths.count, 2);
    assert_int_equal(options.depths.items[1], 8192);
    assert_string_equal(options.quant, "q8_0");
    assert_int_equal(options.workers.count, 3);
    assert_int_equal(options.workers.items[1].index, 3);
    assert_string_equal(options.workers.items[2].backend, "cpu");
}

static void test_workers_are_read_and_written(void **state) {
    (void)state;
    static const struct {
        const char *given, *written;
        lks_worker_option want;
    } cases[] = {
        {"cuda", "cuda:0", {"cuda", 0, LKS_ALL_ROLES, LKS_LAYERS_ALL, 0, 0}},
        {"hip:1,layers=2", "hip:1,layers=2-2", {"hip", 1, LKS_ALL_ROLES, LKS_LAYERS_GIVEN, 2, 2}},
        {"cpu:0,layers=auto", "cpu,layers=auto", {"cpu", 0, LKS_ALL_ROLES, LKS_LAYERS_AUTO, 0, 0}},
        {"cpu,layers=7", "cpu,layers=7-7", {"cpu", 0, LKS_ALL_ROLES, LKS_LAYERS_GIVEN, 7, 7}},
        {"cpu,roles=verify+draft+prefill", "cpu", {"cpu", 0, LKS_ALL_ROLES, LKS_LAYERS_ALL, 0, 0}},
        {"cuda:12,roles=verify+draft,layers=24-42",
         "cuda:12,layers=24-42,roles=draft+verify",
         {"cuda", 12, LKS_ROLE_DRAFT | LKS_ROLE_VERIFY, LKS_LAYERS_GIVEN, 24, 42}},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_options options =
            parsed((arguments){"run", "m", "--worker", cases[i].given, "--worker", cases[i].written});
        assert_memory_equal(&options.workers.items[0], &cases[i].want, sizeof cases[i].want);
        assert_memory_equal(&options.workers.items[1], &cases[i].want, sizeof cases[i].want);
        assert_string_equal(lks_worker_as_text(&cases[i].want).text, cases[i].written);
    }
    lks_options options = parsed((arguments){"run", "m"});
    for (int i = 0; i <= LKS_MAX_WORKERS; i++)
        assert_int_equal(lks_options_set(&options, "worker", "cpu", NULL), i < LKS_MAX_WORKERS);
}

static void test_drafters_and_widths(void **state) {
    (void)state;
    static const struct {
        arguments words;
        const char *path, *written;
        uint32_t width;
    } cases[] = {
        {{"run", "m"}, NULL, "--", 0},
        {{"run", "m", "--draft", "ngram"}, NULL, "--draft=ngram", 0},
        {{"run", "m", "--draft", "off", "--draft-width", "auto"}, NULL, "--draft=off", 0},
        {{"run", "m", "--draft", "./off", "--draft-width", "1"}, "./off", "--draft=./off", 1},
        {{"run", "m", "--draft-width", "31"}, NULL, "--draft-width=31", 31},
        {{"run", "m", "--draft-width", "32"}, NULL, "--draft-width=31", 31},
        {{"run", "m", "--draft-width", "7", "--draft-width", "auto"}, NULL, "--draft-width=auto", 0},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_options options = parsed(cases[i].words);
        assert_ptr_equal(lks_drafter_path(&options), cases[i].path ? options.draft : NULL);
        assert_int_equal(options.draft_width, cases[i].width);
        char **argv = lks_options_daemon_argv(&options, "d");
        assert_string_equal(argv[1], cases[i].written);
        free((void *)argv);
    }
}

static void test_wrong_usage_names_the_cause(void **state) {
    (void)state;
    static const struct {
        arguments words;
        const char *cause;
    } cases[] = {
        {{"fly"}, "'fly'"},
        {{"--json"}, "no command"},
        {{"run"}, "needs a model"},
        {{"run", ""}, "needs a model"},
        {{"run", "m", "a", "b"}, "'b': put the prompt in quotes"},
        {{"ls", "a", "b", "c", "d", "e"}, "'a'"},
        {{"run", "m", "--nope=1"}, "--nope"},
        {{"run", "m", "-x"}, "-x"},
        {{"run", "m", "--=1"}, "unknown flag"},
        {{"run", "m", "--port", "1"}, "--port is not a flag of lockstep run"},
        {{"serve", "m", "--private"}, "--private"},
        {{"run", "m", "--ctx"}, "--ctx needs a value"},
        {{"run", "m", "--system", "--seed", "1"}, "--system needs a value"},
        {{"run", "m", "--ctx", "-1"}, "--ctx takes"},
        {{"run", "m", "--ctx", "12x"}, "'12x'"},
        {{"run", "m", "--ctx", "4294967298"}, "--ctx"},
        {{"run", "m", "--ctx", "4097M"}, "--ctx"},
        {{"run", "m", "--chunk", "0"}, "--chunk"},
        {{"run", "m", "--seed", "9223372036854775808"}, "--seed"},
        {{"run", "m", "--temperature", "nan"}, "--temperature"},
        {{"run", "m", "--temperature", ""}, "--temperature"},
        {{"run", "m", "--top-p", "1.5"}, "from 0 to 1"},
        {{"run", "m", "--graphs", "maybe"}, "on|off"},
        {{"run", "m", "--math", "portable|tensor"}, "--math"},
        {{"run", "m", "--worker", "rocm:0"}, "no worker for 'rocm' devices; use cpu, cuda:N or hip:N"},
        {{"run", "m", "--worker", "cud"}, "no worker for 'cud'"},
        {{"run", "m", "--worker", ""}, "--worker takes cpu, cuda:N or hip:N, not ''"},
        {{"run", "m", "--worker", "cuda:"}, "N from 0 to 1023, not 'cuda:'"},
        {{"run", "m", "--worker", "cpu:1,layers=0"}, "not 'cpu:1'"},
        {{"run", "m", "--worker", "layers=0-3"}, "no worker for 'layers=0-3' devices"},
        {{"run", "m", "--worker", "cpu,"}, "'' is not a setting"},
        {{"run", "m", "--worker", "cpu,layer=1"}, "--worker cpu,layer=1: 'layer=1' is not a setting"},
        {{"run", "m", "--worker", "cpu,layers"}, "'layers' is not a setting"},
        {{"run", "m", "--worker", "cpu,roles=prefill,verify"}, "'verify' is not a setting"},
        {{"run", "m", "--worker", "cpu,layers="}, "or auto, not ''"},
        {{"run", "m", "--worker", "cpu,layers=3-"}, "not '3-'"},
        {{"run", "m", "--worker", "cpu,layers=-3"}, "not '-3'"},
        {{"run", "m", "--worker", "cpu,layers=1-2-3,roles=verify"}, "not '1-2-3'"},
        {{"run", "m", "--worker", "cpu,layers=0-4294967296"}, "not '0-4294967296'"},
        {{"run", "m", "--worker", "cpu,layers=3-1"}, "3-1 ends before it starts"},
        {{"run", "m", "--worker", "cpu,layers=1,layers=auto"}, "layers is given twice"},
        {{"run", "m", "--worker", "cpu,roles=draft,roles=verify"}, "roles is given twice"},
        {{"run", "m", "--worker", "cpu,roles=prefill+decode"}, "joined by +, not 'decode'"},
        {{"run", "m", "--worker", "cpu,roles=verify+"}, "joined by +, not ''"},
        {{"run", "m", "--worker", "cpu,roles=draft,layers=0-3"}, "only drafts holds no layers"},
        {{"run", "m", "--kv-dir-size", "1G"}, "--kv-dir-size needs --kv-dir"},
        {{"run", "m", "--kv-dir", ""}, "--kv-dir"},
        {{"run", "m", "--job-timeout", "0"}, "--job-timeout takes a whole number from 1"},
        {{"run", "m", "--draft", ""}, "--draft takes ngram|PATH|off, not ''"},
        {{"run", "m", "--draft-width", "0"}, "--draft-width takes auto or a whole number from 1 to 31"},
        {{"run", "m", "--draft-width", "33"}, "not '33'"},
        {{"run", "m", "--draft-width", "4x"}, "not '4x'"},
        {{"run", "m", "--draft-width", "4294967297"}, "--draft-width takes"},
        {{"run", "m", "--draft-width", "4", "--draft", "off"}, "--draft-width needs a drafter"},
        {{"run", "m", "--kv-size", "0"}, "--kv-size"},
        {{"bench", "m", "--streams", "1,"}, "--streams"},
        {{"bench", "m", "--depth", "1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1"}, "--depth"},
        {{"status", "--json=1"}, "--json takes no value"},
        {{"serve", "m", "--port", "65536"}, "--port"},
        {{"serve", "m", "--api-key", ""}, "--api-key"},
        {{"serve", "m", "--host", "::1"}, "--host needs --port"},
        {{"logits", "m", "--ids", "i"}, "--out"},
        {{"run", "--connect", "s", "--ctx", "64"}, "--ctx cannot be used with --connect"},
        {{"run", "--connect", "s", "--draft", "ngram"}, "keeps the drafter that it started with"},
        {{"bench", "--connect", "s", "--draft", "off"}, "--draft cannot be used with --connect"},
        {{"check", "m", "--connect", "s"}, "in place of the model"},
        {{"status", "--socket", "a", "--connect", "b"}, "--socket"},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_options options;
        lks_error err = {0};
        if (parse(&options, LKS_COMMAND_NONE, cases[i].words, &err) || !strstr(err.text, cases[i].cause))
            fail_msg("case %zu: wanted '%s', got '%s'", i, cases[i].cause, err.text);
    }
}

static void test_sizes(void **state) {
    (void)state;
    static const struct {
        const char *text;
        uint64_t bytes;
    } good[] = {
        {"0", 0},
        {"4096", 4096},
        {"7B", 7},
        {"3k", 3 << 10},
        {"512M", 512 << 20},
        {"1.5G", 3 << 29},
        {"16GB", 16ull << 30},
        {"16 GiB", 16ull << 30},
        {"2tib", 2ull << 40},
    };
    static const char *const bad[] = {"",    "G",   "-1G",   "1.5",      "1.G",
                                      "1iB", "1e3", "16GBs", "8388608T", "99999999999999999999"};
    uint64_t bytes = 0;
    for (size_t i = 0; i < LKS_COUNT(good); i++)
        if (!lks_parse_size(good[i].text, &bytes) || bytes != good[i].bytes)
            fail_msg("%s", good[i].text);
    for (size_t i = 0; i < LKS_COUNT(bad); i++)
        if (lks_parse_size(bad[i], &bytes))
            fail_msg("'%s' was accepted", bad[i]);
}

static void sample_value(const lks_flag *flag, char *value, size_t size) {
    const char *last_choice = flag->value ? strrchr(flag->value, '|') : NULL;
    const char *text = flag->kind == LKS_FLAG_WORKER ? "cuda:2,layers=1-3,roles=verify"
                       : last_choice                 ? last_choice + 1
                       : flag->kind == LKS_FLAG_NAME ? "--odd = text"
                                                     : "17";
    snprintf(value, size, "%s", text);
}

/* Walks the table, so a new flag is covered without a new case. */
static void test_every_daemon_flag_reaches_the_daemon(void **state) {
    (void)state;
    char values[64][32];
    lks_options sent, received;
    lks_options_init(&sent, LKS_COMMAND_DAEMON);
    sent.model = "--a model";
    for (size_t i = 0; i < lks_n_flags; i++) {
        const lks_flag *flag = &lks_flags[i];
        sample_value(flag, values[i], sizeof values[i]);
        if (flag->commands & LKS_ON(DAEMON) && !(flag->commands & LKS_ON(LS)))
            assert_true(lks_options_set(&sent, flag->name, flag->value ? values[i] : NULL, NULL));
    }
    assert_true(lks_options_set(&sent, "worker", "cpu", NULL));
    char **argv = lks_options_daemon_argv(&sent, "lockstepd");
    assert_true(parse(&received, LKS_COMMAND_DAEMON, (const char *const *)argv + 1, NULL));
    assert_int_equal(received.given, sent.given);
    assert_string_equal(received.model, sent.model);
    assert_string_equal(received.api_key, "--odd = text");
    assert_memory_equal(&received.workers, &sent.workers, sizeof sent.workers);
    assert_true(received.is_private && !received.graphs && received.log_level == LKS_LOG_DEBUG);
    assert_true(received.kv_size == 17 && received.port == 17 && received.parallel == 17);
    char **again = lks_options_daemon_argv(&received, "lockstepd");
    for (size_t i = 0; argv[i] || again[i]; i++)
        assert_string_equal(again[i], argv[i]);
    free((void *)again);
    free((void *)argv);
}

static void test_client_flags_stay_with_the_client(void **state) {
    (void)state;
    lks_options options = parsed((arguments){"run", "m", "p", "--seed", "1", "--kv-size", "1K"});
    char **argv = lks_options_daemon_argv(&options, "d");
    static const char *const wanted[] = {"d", "--kv-size=1024", "--", "m"};
    for (size_t i = 0; i < LKS_COUNT(wanted); i++)
        assert_string_equal(argv[i], wanted[i]);
    assert_null(argv[LKS_COUNT(wanted)]);
    free((void *)argv);
}

static void test_a_refused_value_changes_nothing(void **state) {
    (void)state;
    lks_options options = parsed((arguments){"run", "m", "--ctx", "64"});
    assert_false(lks_options_set(&options, "ctx", "1", NULL));
    assert_false(lks_options_set(&options, "math", "fast", NULL));
    assert_true(options.ctx == 64 && !options.math && !lks_options_given(&options, "math"));
}

static void test_private_report(void **state) {
    (void)state;
    lks_error err;
    assert_true(lks_private_parse("0 ready\n", &err));
    assert_false(lks_private_parse("4 x.gguf is cut short\n", &err));
    assert_int_equal(err.code, LKS_EFORMAT);
    assert_string_equal(err.text, "x.gguf is cut short");
    assert_false(lks_private_parse("hello\n", &err));
    assert_int_equal(err.code, LKS_EINTERNAL);
}

static void test_runtime_folder_is_private(void **state) {
    (void)state;
    char base[] = "/tmp/lks-XXXXXX", folder[LKS_SOCKET_PATH_BYTES], path[LKS_SOCKET_PATH_BYTES];
    lks_error err;
    struct stat info;
    assert_non_null(mkdtemp(base));
    setenv("XDG_RUNTIME_DIR", base, 1);
    assert_true(lks_runtime_folder(folder, sizeof folder, &err));
    assert_true(stat(folder, &info) == 0 && (info.st_mode & 0777) == 0700);
    assert_true(lks_default_socket(path, sizeof path, &err));
    assert_string_equal(path + strlen(base), "/lockstep/lockstep.sock");
    assert_false(lks_default_socket(path, 30, &err));

    chmod(folder, 0755);
    assert_false(lks_default_socket(path, sizeof path, &err));
    assert_non_null(strstr(err.text, "open to other users"));
    chmod(folder, 0700);
    if (chown(folder, geteuid() + 1, (gid_t)-1) == 0) { /* only root can */
        assert_false(lks_default_socket(path, sizeof path, &err));
        assert_non_null(strstr(err.text, "belongs to user"));
    }
    assert_true(rmdir(folder) == 0 && symlink(base, folder) == 0);
    assert_false(lks_private_folder(path, sizeof path, &err));
    assert_non_null(strstr(err.text, "not a folder"));
    assert_true(unlink(folder) == 0 && rmdir(base) == 0);
}

static void test_sibling_program(void **state) {
    (void)state;
    char path[LKS_PATH_BYTES];
    lks_error err;
    assert_true(lks_sibling_program(path, sizeof path, "test_options", &err));
    assert_true(path[0] == '/' && access(path, X_OK) == 0);
    assert_false(lks_sibling_program(path, sizeof path, "absent", &err));
    assert_non_null(strstr(err.text, "/absent"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_flags_stand_anywhere),
        cmocka_unit_test(test_text_that_looks_like_a_flag),
        cmocka_unit_test(test_lists_and_spellings),
        cmocka_unit_test(test_workers_are_read_and_written),
        cmocka_unit_test(test_drafters_and_widths),
        cmocka_unit_test(test_wrong_usage_names_the_cause),
        cmocka_unit_test(test_sizes),
        cmocka_unit_test(test_every_daemon_flag_reaches_the_daemon),
        cmocka_unit_test(test_client_flags_stay_with_the_client),
        cmocka_unit_test(test_a_refused_value_changes_nothing),
        cmocka_unit_test(test_private_report),
        cmocka_unit_test(test_runtime_folder_is_private),
        cmocka_unit_test(test_sibling_program),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
