/* libFuzzer's entry points. It leaves flags with two dashes to us:
 *   --target=NAME  the target to run
 *   --folder=PATH  an empty folder for its files; other paths must then be absolute
 *   --write-seeds  write its seeds there, if it makes its own, and end */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "proto/log.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerInitialize(const int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static const fuzz_target *const targets[] = {
    &config_target, &disk_target,    &gguf_target,        &http_target,   &jinja_target,    &message_target,
    &reply_target,  &request_target, &safetensors_target, &schema_target, &tokenizer_target};
static const fuzz_target *chosen;

static const char *value_of(char **arguments, int count, const char *flag) {
    for (int i = 1; i < count; i++)
        if (strncmp(arguments[i], flag, strlen(flag)) == 0)
            return arguments[i] + strlen(flag);
    return NULL;
}

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    const char *name = value_of(*argv, *argc, "--target="), *folder = value_of(*argv, *argc, "--folder=");
    for (size_t i = 0; name && i < LKS_COUNT(targets); i++)
        if (strcmp(name, targets[i]->name) == 0)
            chosen = targets[i];
    if (!chosen || !folder || chdir(folder) != 0) {
        fprintf(stderr, "lockstep-fuzz needs a known --target=NAME and an existing --folder=PATH\n");
        exit(2);
    }
    lks_log_setup("lockstep-fuzz", LKS_LOG_ERROR);
    if (!value_of(*argv, *argc, "--write-seeds"))
        return 0;
    if (chosen->write_seeds)
        chosen->write_seeds();
    exit(0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    chosen->run((span){(const char *)data, size});
    return 0;
}
