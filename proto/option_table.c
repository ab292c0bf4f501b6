#include "proto/option_table.h"

#include "proto/job.h"

#define DAEMONS (LKS_ON(SERVE) | LKS_ON(DAEMON))
#define MODEL_CLIENTS (LKS_ON(RUN) | LKS_ON(LOGITS) | LKS_ON(CHECK) | LKS_ON(BENCH) | LKS_ON(TOKENIZE))
#define ENGINE (DAEMONS | MODEL_CLIENTS)
#define CONTROL (LKS_ON(STATUS) | LKS_ON(STOP))
#define EVERY (~0u)
#define MAX_TOKENS (1 << 30)

#define FLAG(name, value, kind, commands, field, least, most, help)                                          \
    { name, value, LKS_FLAG_##kind, commands, offsetof(lks_options, field), least, most, help }

const lks_flag lks_flags[] = {
    FLAG("max-tokens", "N", COUNT, LKS_ON(RUN), max_tokens, 1, MAX_TOKENS,
         "end an answer after N tokens (default: when the context is full)"),
    FLAG("temperature", "T", REAL, LKS_ON(RUN), temperature, 0, 100,
         "0 is greedy (default: the model's, else 0.3)"),
    FLAG("top-k", "N", INTEGER, LKS_ON(RUN), top_k, 0, MAX_TOKENS, "keep the N likeliest tokens; 0 is off"),
    FLAG("top-p", "P", REAL, LKS_ON(RUN), top_p, 0, 1, "keep the likeliest tokens that hold this share"),
    FLAG("min-p", "P", REAL, LKS_ON(RUN), min_p, 0, 1, "drop tokens below this share of the likeliest"),
    FLAG("seed", "N", INTEGER, LKS_ON(RUN) | LKS_ON(CHECK), seed, 0, INT64_MAX, "fix the random choices"),
    FLAG("system", "TEXT", TEXT, LKS_ON(RUN), system, 0, 0, "the system message"),
    FLAG("think", "on|off", ON_OFF, LKS_ON(RUN), think, 0, 0, "reason first, if the model's template can"),

    FLAG("ids", "FILE", NAME, LKS_ON(LOGITS), ids, 0, 0,
         "token ids, split by white space; - is standard input"),
    FLAG("out", "FILE.npy", NAME, LKS_ON(LOGITS), out, 0, 0, "where to write f32 [tokens, vocabulary]"),

    FLAG("tokens", "N", COUNT, LKS_ON(CHECK), tokens, 8, MAX_TOKENS, "the sequence's length (default 2100)"),
    FLAG("full", NULL, SWITCH, LKS_ON(CHECK), full, 0, 0, "run every path over the whole sequence"),
    FLAG("compare", "on|off", ON_OFF, LKS_ON(CHECK), compare, 0, 0,
         "also compare all the devices found, under --math portable (default on)"),

    FLAG("prompt-tokens", "N", COUNT, LKS_ON(BENCH), prompt_tokens, 0, MAX_TOKENS,
         "the prefill's length; 0 skips it (default: 2048 on a GPU, 512 on a CPU)"),
    FLAG("decode-tokens", "N", COUNT, LKS_ON(BENCH), decode_tokens, 0, MAX_TOKENS,
         "timed tokens of each stream; 0 skips decoding (default 128)"),
    FLAG("depth", "N,...", COUNTS, LKS_ON(BENCH), depths, 0, MAX_TOKENS,
         "tokens in the context before decoding (default 0)"),
    FLAG("streams", "N,...", COUNTS, LKS_ON(BENCH), streams, 1, 512,
         "requests that decode at once (default 1)"),
    FLAG("repeats", "N", COUNT, LKS_ON(BENCH), repeats, 1, 1000, "runs to take the median of (default 3)"),

    FLAG("json", NULL, SWITCH, LKS_ON(CHECK) | LKS_ON(BENCH) | LKS_ON(STATUS) | LKS_ON(LS), json, 0, 0,
         "print JSON"),
    FLAG("connect", "ADDRESS", NAME, MODEL_CLIENTS | CONTROL, connect, 0, 0,
         "use a running daemon: a socket's path, http://HOST:PORT, or default"),
    FLAG("socket", "PATH", NAME, DAEMONS | CONTROL, socket, 0, 0,
         "the Unix socket (default: $XDG_RUNTIME_DIR/lockstep/lockstep.sock)"),
    FLAG("port", "N", INTEGER, DAEMONS, port, 0, 65535, "also listen on TCP; 0 takes any free port"),
    FLAG("host", "HOST", NAME, DAEMONS, host, 0, 0, "the address for --port (default 127.0.0.1)"),
    FLAG("api-key", "KEY", NAME, ENGINE | CONTROL, api_key, 0, 0,
         "the key that requests must carry (default: $" LKS_API_KEY_VARIABLE ")"),
    FLAG("max-queue", "N", COUNT, DAEMONS, max_queue, 1, MAX_TOKENS,
         "requests that may wait; more get a 503 (default 4096)"),
    FLAG("drain-timeout", "SECONDS", COUNT, DAEMONS, drain_timeout, 0, 86400,
         "after SIGTERM, give running requests this long to finish (default 0)"),
    FLAG("name", "NAME", NAME, DAEMONS, name, 0, 0, "the model's name in replies (default: MODEL)"),
    FLAG("private", NULL, SWITCH, LKS_ON(DAEMON), is_private, 0, 0,
         "report readiness on standard output, and stop when standard input ends"),

    FLAG("worker", "DEVICE[,layers=A-B|N|auto][,roles=prefill+draft+verify]", WORKER, ENGINE, workers, 0, 0,
         "cpu, cuda:N or hip:N, once for each worker (default: the best device found)"),
    FLAG("math", "portable|tensor", CHOICE, ENGINE, math, 0, 0,
         "the arithmetic (default: the device's, or portable where unlike devices share layers)"),
    FLAG("ctx", "N", COUNT, ENGINE, ctx, 2, MAX_TOKENS,
         "the context in tokens (default: the model's, or what memory holds)"),
    FLAG("chunk", "N", COUNT, ENGINE, chunk, 1, MAX_TOKENS, "the prefill width; 1 is token by token"),
    FLAG("threads", "N", COUNT, ENGINE, threads, 1, 1024, "a CPU worker's threads"),
    FLAG("graphs", "on|off", ON_OFF, ENGINE, graphs, 0, 0, "replay recorded steps on a GPU (default on)"),
    FLAG("quant", "q8_0|q4_0", CHOICE, ENGINE, quant, 0, 0, "quantize float weights at load"),
    FLAG("kv-rounding", "on|off", ON_OFF, ENGINE, kv_rounding, 0, 0,
         "round DeepSeek V4's cache to FP8 and FP4 (default on)"),
    FLAG("kv-size", "SIZE", SIZE, ENGINE, kv_size, 1, INT64_MAX, "host memory for the KV cache, such as 8G"),
    FLAG("kv-device-size", "SIZE", SIZE, ENGINE, kv_device_size, 1, INT64_MAX,
         "GPU memory for each worker's KV cache"),
    FLAG("kv-dir", "DIR", NAME, ENGINE, kv_dir, 0, 0,
         "also keep the KV cache in this folder, across restarts"),
    FLAG("kv-dir-size", "SIZE", SIZE, ENGINE, kv_dir_size, 1, INT64_MAX, "the most that --kv-dir may hold"),
    FLAG("expert-cache", "SIZE", SIZE, ENGINE, expert_cache, 1, INT64_MAX,
         "memory for each worker's experts on its device; those that do not fit stream"),
    FLAG("expert-ram", "SIZE", SIZE, ENGINE, expert_ram, 1, INT64_MAX,
         "host memory for each GPU worker's streaming experts"),
    FLAG("draft", "ngram|PATH|off", NAME, ENGINE, draft, 0, 0,
         "guess ahead from the text so far (default), or with a drafter or a small model"),
    FLAG("draft-width", "N|auto", WIDTH, ENGINE, draft_width, 1, LKS_MAX_DRAFTS,
         "tokens drafted for each step (default auto: as many as pay)"),
    FLAG("busy-wait", "auto|on|off", CHOICE, ENGINE, busy_wait, 0, 0,
         "spend a core on answering a GPU sooner (default auto: if one is spare)"),
    FLAG("job-timeout", "SECONDS", COUNT, ENGINE, job_timeout, 1, 86400,
         "replace a worker whose step takes longer (default: by the step's size)"),
    FLAG("parallel", "N", COUNT, ENGINE, parallel, 1, 1024,
         "requests that run at once; the others wait (default up to 64)"),
    FLAG("max-parallel", "N", COUNT, ENGINE, max_parallel, 1, 1024,
         "as --parallel, but lowered if memory needs it (default 64)"),
    FLAG("log-level", "error|warn|info|debug", LEVEL, ENGINE, log_level, 0, 0, "what the daemon prints"),

    FLAG("config", "FILE", NAME, EVERY & ~LKS_ON(RM), config_path, 0, 0,
         "read the model and flags from lines of key = value; the command line wins"),
    FLAG("help", NULL, SWITCH, EVERY, help, 0, 0, "print this help"),
    FLAG("version", NULL, SWITCH, EVERY, version, 0, 0, "print the version"),
};

const size_t lks_n_flags = LKS_COUNT(lks_flags);
_Static_assert(LKS_COUNT(lks_flags) <= LKS_MAX_FLAGS, "lks_options.given has a bit for each flag");

const lks_flag *lks_flag_find(const char *name, size_t length) {
    for (size_t i = 0; i < lks_n_flags; i++)
        if (strlen(lks_flags[i].name) == length && memcmp(lks_flags[i].name, name, length) == 0)
            return &lks_flags[i];
    return NULL;
}

#define COMMAND(name, arguments, takes_model, takes_prompt, summary)                                         \
    { name, "lockstep " name, arguments, summary, takes_model, takes_prompt }

const lks_command_row lks_commands[] = {
    [LKS_COMMAND_RUN] =
        COMMAND("run", "MODEL [PROMPT]", true, true, "stream an answer; with no prompt on a terminal, chat"),
    [LKS_COMMAND_SERVE] = COMMAND("serve", "MODEL", true, false, "serve the model over HTTP"),
    [LKS_COMMAND_LOGITS] = COMMAND("logits", "MODEL --ids FILE --out FILE.npy", true, false,
                                   "write the logits at every position"),
    [LKS_COMMAND_CHECK] =
        COMMAND("check", "MODEL", true, false, "prove that every fast path gives the same bits here"),
    [LKS_COMMAND_BENCH] = COMMAND("bench", "MODEL", true, false, "measure speed through the daemon"),
    [LKS_COMMAND_STATUS] = COMMAND("status", "", false, false, "describe a running daemon"),
    [LKS_COMMAND_TOKENIZE] =
        COMMAND("tokenize", "MODEL", true, false, "print the ids of the text on standard input"),
    [LKS_COMMAND_PULL] = COMMAND("pull", "MODEL", true, false, "download a model from the hub"),
    [LKS_COMMAND_LS] = COMMAND("ls", "", false, false, "list the downloaded models"),
    [LKS_COMMAND_RM] = COMMAND("rm", "MODEL", true, false, "remove a downloaded model"),
    [LKS_COMMAND_STOP] = COMMAND("stop", "", false, false, "stop a running daemon"),
    [LKS_COMMAND_DAEMON] = {"", "lockstepd", "PATH", "serve a GGUF file or a Hugging Face folder over HTTP",
                            true, false},
    [LKS_COMMAND_NONE] = {"", "lockstep", "COMMAND", "run language models, fast and exact to the bit", false,
                          false},
};
