#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#include "proto/config.h"

#define MAX_ARGUMENTS 8

typedef const char *arguments[MAX_ARGUMENTS];

/* lockstep WORDS --config FILE, where the file holds `text`. */
static bool parse(lks_options *options, const char *text, const char *const *words, lks_error *err) {
    static char flag[64];
    int file = memfd_create("config", 0), argc = 2;
    assert_int_equal(write(file, text, strlen(text)), strlen(text));
    snprintf(flag, sizeof flag, "--config=/proc/self/fd/%d", file);
    char *argv[MAX_ARGUMENTS + 2] = {"lockstep", flag};
    for (; *words; words++)
        argv[argc++] = (char *)*words;
    bool ok = lks_options_parse(options, LKS_COMMAND_NONE, argc, argv, err);
    close(file);
    return ok;
}

static lks_options parsed(const char *text, const char *const *words) {
    lks_options options;
    lks_error err;
    if (!parse(&options, text, words, &err))
        fail_msg("%s: %s", text, err.text);
    return options;
}

/* `wanted` is what lockstepd would get, with a space after each argument. */
static void expect_daemon(const char *text, const char *const *words, const char *wanted) {
    lks_options options = parsed(text, words);
    lks_buffer line = {0};
    char **argv = lks_options_daemon_argv(&options, "lockstepd");
    for (size_t i = 1; argv[i]; i++)
        lks_buffer_printf(&line, "%s ", argv[i]);
    assert_string_equal(line.data, wanted);
    lks_buffer_free(&line);
    free((void *)argv);
    lks_options_free(&options);
}

static void test_every_spelling_means_the_same(void **state) {
    (void)state;
    static const char *const files[] = {
        "model = a b\nkv-size = 16G\ngraphs = off\nworker = cpu,layers=0-3\n",
        "\xEF\xBB\xBFmodel=a b\r\nkv-size=16GB\r\n\r\ngraphs=OFF\r\nworker=cpu,layers=0-3",
        "  model\t=  a b \t\r kv-size = 16 GiB \r\tgraphs = false\r worker = cpu, layers = 0 - 3\r",
        "# a\n; b\nmodel = \"a b\" # it's\nkv_size: '16 gb'\nGraphs: no # c\nWORKER: cpu,layers=0-3\n",
        "--model a b\n--kv-size=16384M\n--graphs 0\n--worker cpu,layers=0-3\n",
        "model\xC2\xA0= a b\xC2\xA0\nkv-size = 16\xC2\xA0GiB\ngraphs = off\nworker = cpu,layers=0-3\n",
    };
    for (size_t i = 0; i < LKS_COUNT(files); i++)
        expect_daemon(files[i], (arguments){"serve"},
                      "--worker=cpu,layers=0-3 --graphs=off --kv-size=17179869184 -- a b ");
}

static void test_what_reaches_the_daemon(void **state) {
    (void)state;
    static const struct {
        const char *file;
        arguments words;
        const char *wanted;
    } cases[] = {
        {"", {"serve", "m"}, "-- m "},
        {"model = f\nctx = 64\nchunk = 8", {"serve", "m", "--ctx", "32"}, "--ctx=32 --chunk=8 -- m "},
        {"worker = cpu\nworker = hip:1", {"serve", "m"}, "--worker=cpu --worker=hip:1 -- m "},
        {"worker = cpu\nworker = hip:1", {"serve", "m", "--worker=cuda"}, "--worker=cuda:0 -- m "},
        {"draft-width = 4", {"serve", "m", "--draft=off"}, "--draft=off -- m "},
        {"host = h", {"serve", "m", "--port=1"}, "--port=1 --host=h -- m "},
        {"model = f\nport = 1\nhost = h", {"run"}, "-- f "},
        {"model = f\nconnect = default\nseed = 1", {"serve"}, "-- f "},
        {"model = ~/f#1\nname = \" # \"", {"serve"}, "--name= #  -- /home/f#1 "},
        {"api-key = secret", {"serve", "m"}, "-- m "},
        {"busy-wait = true", {"serve", "m"}, "--busy-wait=on -- m "},
        {"busy-wait = 0", {"serve", "m"}, "--busy-wait=off -- m "},
        {"busy-wait = AUTO", {"serve", "m"}, "--busy-wait=auto -- m "},
    };
    setenv("HOME", "/home", 1);
    for (size_t i = 0; i < LKS_COUNT(cases); i++)
        expect_daemon(cases[i].file, cases[i].words, cases[i].wanted);
}

static const char *or_none(const char *text) {
    return text ? text : "none";
}

static void test_the_model_the_prompt_and_the_daemon(void **state) {
    (void)state;
    static const struct {
        const char *file;
        arguments words;
        const char *model, *prompt, *connect;
    } cases[] = {
        {"model = f", {"run", "p"}, "f", "p", "none"},
        {"model = f", {"run", "m", "p"}, "m", "p", "none"},
        {"ctx = 64", {"run", "m"}, "m", "none", "none"},
        {"model = f\nctx = 64", {"run", "--connect=c", "p"}, "none", "p", "c"},
        {"model = f\nctx = 64\nconnect = c", {"run", "p"}, "none", "p", "c"},
        {"connect = c", {"run", "m", "p"}, "m", "p", "none"},
        {"connect = c", {"status", "--socket=s"}, "none", "none", "none"},
        {"model = f\nconnect = c", {"pull"}, "f", "none", "none"},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_options options = parsed(cases[i].file, cases[i].words);
        assert_string_equal(or_none(options.model), cases[i].model);
        assert_string_equal(or_none(options.prompt), cases[i].prompt);
        assert_string_equal(or_none(options.connect), cases[i].connect);
        lks_options_free(&options);
    }
}

static void test_switches(void **state) {
    (void)state;
    static const char *const files[] = {"json = off", "json", "json = No", "json = true"};
    for (size_t i = 0; i < LKS_COUNT(files); i++) {
        lks_options options = parsed(files[i], (arguments){"ls"});
        assert_int_equal(options.json, i % 2);
        lks_options_free(&options);
    }
}

static void test_where_the_key_comes_from(void **state) {
    (void)state;
    static const struct {
        const char *variable, *file;
        arguments words;
        const char *wanted;
    } cases[] = {
        {"v", "api-key = f", {"status", "--api-key=a"}, "a"},
        {"v", "api-key = ~/f", {"status"}, "~/f"},
        {"v", "", {"status"}, "v"},
        {"", "", {"status"}, "none"},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        setenv(LKS_API_KEY_VARIABLE, cases[i].variable, 1);
        lks_options options = parsed(cases[i].file, cases[i].words);
        assert_string_equal(or_none(options.api_key), cases[i].wanted);
        lks_options_free(&options);
    }
    lks_options options;
    setenv(LKS_API_KEY_VARIABLE, "v\n", 1);
    assert_false(parse(&options, "", (arguments){"status"}, NULL));
    assert_true(lks_options_parse(&options, LKS_COMMAND_DAEMON, 4,
                                  (char *[]){"lockstepd", "--private", "--socket=s", "m"}, NULL));
    assert_null(options.api_key);
    unsetenv(LKS_API_KEY_VARIABLE);
}

static void test_errors_name_the_line(void **state) {
    (void)state;
    static const struct {
        const char *file, *wanted;
    } cases[] = {
        {"\r\n# x\r\nkvsize = 1G", ":3: unknown key 'kvsize'; did you mean 'kv-size'?"},
        {"\r\rmodle = m", ":3: unknown key 'modle'; did you mean 'model'?"},
        {"ctx-length = 9", ":1: unknown key 'ctx-length'; did you mean 'ctx'?"},
        {"zzzzzz = 1", ":1: unknown key 'zzzzzz'; a key is model or"},
        {"\nkv-size = 16 bananas", ":2: kv-size takes a size such as 512M or 16G, not '16 bananas'"},
        {"kv-size = 1 6G", ":1: kv-size takes a size"},
        {"kv-size = 1,5G", ":1: kv-size takes a size"},
        {"worker = cuda:1 0", ":1: worker cuda:1 0: a device is"},
        {"temperature = hot", ":1: temperature takes a number from 0 to 100, not 'hot'"},
        {"worker = cpu\nworker = tpu", ":2: worker tpu: there is no worker for 'tpu' devices"},
        {"ctx", ":1: ctx needs a value"},
        {"api-key = # none", ":1: api-key takes KEY, not ''"},
        {"model =", ":1: model needs a value"},
        {"json = maybe", ":1: json takes on|off, not 'maybe'"},
        {"ctx = 8\n\nctx = 9", ":3: ctx is already set on line 1"},
        {"name = \"a\" b", ":1: the value of name starts with \" and does not end with one"},
        {"[serve]", ":1: this file has no [sections]"},
        {"{\"ctx\": 8}", ":1: expected key = value"},
        {"config = other", ":1: --config works only on the command line"},
        {"private", ":1: --private works only on the command line"},
        {"model = m\nhost = h", ":2: host needs --port"},
        {"ctx = 8", "lockstep serve needs a model, and /proc/self/fd/"},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_options options;
        lks_error err = {0};
        if (parse(&options, cases[i].file, (arguments){"serve"}, &err) || !strstr(err.text, cases[i].wanted))
            fail_msg("%s: %s", cases[i].file, err.text);
    }
}

static void test_what_is_no_config_file(void **state) {
    (void)state;
    lks_config *config = NULL;
    lks_error err;
    lks_buffer workers = {0};
    for (int i = 0; i <= LKS_MAX_WORKERS; i++)
        lks_buffer_puts(&workers, "worker = cpu\n");
    assert_false(lks_config_parse(&config, "f", workers.data, workers.size, &err));
    assert_string_equal(err.text, "f:17: worker is given more than 16 times");
    lks_buffer_free(&workers);
    assert_false(lks_config_load(&config, "/dev/zero", &err));
    assert_non_null(strstr(err.text, "save it as UTF-8"));
    assert_false(lks_config_load(&config, "/", &err));
    assert_string_equal(err.text, "cannot read the config file /: Is a directory");
    assert_false(lks_config_load(&config, "/no/such", &err));
    assert_string_equal(err.text, "cannot open the config file /no/such: No such file or directory");
    assert_null(config);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_spelling_means_the_same),
        cmocka_unit_test(test_what_reaches_the_daemon),
        cmocka_unit_test(test_the_model_the_prompt_and_the_daemon),
        cmocka_unit_test(test_switches),
        cmocka_unit_test(test_where_the_key_comes_from),
        cmocka_unit_test(test_errors_name_the_line),
        cmocka_unit_test(test_what_is_no_config_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
