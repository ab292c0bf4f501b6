/* proto/options.h: the command line of lockstep and lockstepd. One table parses the flags, prints --help and
 * writes the flags that start a daemon. Strings are borrowed from the arguments, the environment and the
 * config file. */
#ifndef LKS_PROTO_OPTIONS_H
#define LKS_PROTO_OPTIONS_H

#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "proto/error.h"
#include "proto/log.h"

#define LKS_EXIT_USAGE 2
#define LKS_MAX_WORKERS 16
#define LKS_MAX_LIST 16
#define LKS_DEFAULT_PARALLEL 64
#define LKS_DEFAULT_MAX_QUEUE 4096
#define LKS_API_KEY_VARIABLE "LOCKSTEP_API_KEY"

typedef struct lks_config lks_config;

typedef enum {
    LKS_COMMAND_RUN,
    LKS_COMMAND_SERVE,
    LKS_COMMAND_LOGITS,
    LKS_COMMAND_CHECK,
    LKS_COMMAND_BENCH,
    LKS_COMMAND_STATUS,
    LKS_COMMAND_TOKENIZE,
    LKS_COMMAND_PULL,
    LKS_COMMAND_LS,
    LKS_COMMAND_RM,
    LKS_COMMAND_STOP,
    LKS_COMMAND_DAEMON, /* lockstepd itself */
    LKS_COMMAND_NONE,   /* lockstep, before it has met a command's name */
} lks_command;

typedef enum { LKS_ROLE_PREFILL = 1, LKS_ROLE_DRAFT = 2, LKS_ROLE_VERIFY = 4, LKS_ALL_ROLES = 7 } lks_role;

typedef enum { LKS_LAYERS_ALL, LKS_LAYERS_AUTO, LKS_LAYERS_GIVEN } lks_layer_choice;

typedef struct {
    char backend[8]; /* "cpu", or one of lks_gpu_kinds */
    uint32_t index;
    unsigned roles; /* lks_role bits */
    lks_layer_choice layers;
    uint32_t first_layer, last_layer; /* with LKS_LAYERS_GIVEN */
} lks_worker_option;

typedef struct {
    char backend[8];
    uint16_t pci_vendor;
} lks_gpu_kind;

#define LKS_GPU_KINDS 2
extern const lks_gpu_kind lks_gpu_kinds[LKS_GPU_KINDS]; /* the best first */

static inline bool lks_is_gpu(const lks_worker_option *worker) {
    return strcmp(worker->backend, "cpu") != 0;
}

static inline bool lks_same_device(const lks_worker_option *a, const lks_worker_option *b) {
    return a->index == b->index && strcmp(a->backend, b->backend) == 0;
}

typedef struct {
    lks_worker_option items[LKS_MAX_WORKERS];
    uint32_t count;
} lks_worker_list;

typedef struct {
    uint32_t items[LKS_MAX_LIST], count;
} lks_count_list;

/* Unless a comment says otherwise, 0 and NULL mean "not given: choose a default". */
typedef struct {
    lks_command command;
    bool help, version; /* when either is set, the rest may be incomplete */
    const char *model;  /* for lockstepd, always a local path */
    const char *prompt;
    const char *config_path;
    lks_config *config; /* what that file says; copies of the options borrow it */

    /* The engine. */
    lks_worker_list workers; /* none: the best device found */
    const char *math;        /* "portable" or "tensor" */
    const char *quant;       /* "q8_0" or "q4_0" */
    uint32_t ctx;
    uint32_t chunk; /* the most prompt rows of a request in one step; a step must have room for them */
    uint32_t threads;
    uint32_t parallel;     /* requests that run at once */
    uint32_t max_parallel; /* without `parallel`: the most, if memory allows */
    bool graphs;           /* true by default */
    bool kv_rounding;      /* likewise */
    uint64_t kv_size, kv_device_size;
    uint64_t expert_cache, expert_ram;
    const char *draft;    /* "ngram", "off" or a drafter's files; NULL is "ngram" */
    uint32_t draft_width; /* the tokens drafted for every step; 0 is "auto" */
    const char *kv_dir;   /* NULL: no disk tier */
    uint64_t kv_dir_size;
    const char *busy_wait;   /* "auto", "on" or "off"; NULL is "auto" */
    uint32_t job_timeout;    /* seconds; by default it follows from the size of the job */
    lks_log_level log_level; /* info by default; warn for a private daemon */

    /* The server. */
    const char *socket; /* NULL: lks_default_socket */
    int64_t port;       /* -1: no TCP; 0: any free port */
    const char *host;   /* NULL: loopback */
    /* A key from the config file or the environment does not count as given, so that it never reaches a
     * daemon's arguments, which every user can read. */
    const char *api_key;
    uint32_t max_queue;     /* sequences that may wait beyond `parallel` */
    uint32_t drain_timeout; /* seconds; 0: SIGTERM stops at once */
    const char *name;       /* the model as the user named it, for /v1/models and status; NULL: `model` */
    /* lockstepd --private belongs to the process that started it:
     * - It stops cleanly when its standard input reaches its end, also while loading. That is a pipe or a
     *   socket from the owner, so it covers SIGKILL. Workers must inherit neither it nor standard output.
     * - It calls lks_private_report (proto/private.h) once: when it can serve, or with the error that keeps
     * it from starting. It does not log that error, and exits with 1.
     * - On exit it removes its socket, and then the socket's folder, which is its own.
     * - At the default log level it prints warnings, errors and the notice of a reduced context. */
    bool is_private;

    /* The client. */
    const char *connect;
    bool json;
    uint32_t max_tokens;
    double temperature, top_p, min_p; /* -1: the model's default */
    int64_t top_k, seed;              /* -1: not given */
    const char *system;
    bool think; /* only if given */
    const char *ids, *out;
    bool full;
    bool compare; /* true by default */
    uint32_t tokens;
    uint32_t prompt_tokens, decode_tokens, repeats;
    lks_count_list depths, streams;

    uint64_t given; /* see lks_options_given */
} lks_options;

static inline uint32_t lks_most_parallel(const lks_options *options) {
    return options->parallel       ? options->parallel
           : options->max_parallel ? options->max_parallel
                                   : LKS_DEFAULT_PARALLEL;
}

void lks_options_init(lks_options *options, lks_command command);
/* Initializes options and reads argv[1, argc). With LKS_COMMAND_NONE, the first word names the command.
 * What they leave open comes from the file of --config, if any.
 * Failure is wrong usage: print err->text and exit with LKS_EXIT_USAGE. */
bool lks_options_parse(lks_options *options, lks_command command, int argc, char *const *argv,
                       lks_error *err);
/* Releases the config file after a successful parse, and with it the strings that came from there. */
void lks_options_free(lks_options *options);
/* Sets one flag of options->command, named without its dashes. value is NULL for a flag that takes none. */
bool lks_options_set(lks_options *options, const char *name, const char *value, lks_error *err);
bool lks_options_given(const lks_options *options, const char *name);
/* Whether a command that starts a private daemon passes this flag on to it. */
bool lks_is_engine_flag(const char *name);

static inline bool lks_drafts_are_off(const lks_options *options) {
    return options->draft && strcmp(options->draft, "off") == 0;
}

/* The files that --draft names, or NULL. A file called ngram or off is ./ngram or ./off. */
static inline const char *lks_drafter_path(const lks_options *options) {
    const char *draft = options->draft;
    return draft && strcmp(draft, "ngram") != 0 && !lks_drafts_are_off(options) ? draft : NULL;
}

void lks_options_print_help(lks_command command, FILE *stream);
/* "lockstep run", "lockstepd" */
const char *lks_command_title(lks_command command);

/* The NULL-terminated arguments that start `program`, a lockstepd, on options->model with the daemon's flags
 * that were given. One allocation, which the caller frees; NULL if memory ran out. */
char **lks_options_daemon_argv(const lks_options *options, const char *program);

typedef struct {
    char text[80];
} lks_worker_text;

lks_worker_text lks_device_as_text(const lks_worker_option *worker); /* "cpu", "cuda:0" */
lks_worker_text lks_worker_as_text(const lks_worker_option *worker); /* as --worker takes it */

/* Reads "4096", "1.5G", "16GB" or "16 GiB". K, M, G and T are powers of 1024 in every spelling. */
bool lks_parse_size(const char *text, uint64_t *bytes);

#endif
