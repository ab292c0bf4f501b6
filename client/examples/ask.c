/* usage: ask MODEL QUESTION. Streams an answer, which Ctrl-C cancels, and then reads the question's logits.
 */
#include <lockstep.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

static lockstep_request *chat;

static void on_interrupt(int number) {
    (void)number;
    lockstep_request_cancel(chat);
}

static bool print_event(void *context, const lockstep_event *event) {
    (void)context;
    fputs(lockstep_event_reasoning(event, NULL), stderr);
    fputs(lockstep_event_text(event, NULL), stdout);
    return fflush(stdout) == 0; /* false cancels too */
}

static bool answer(lockstep_client *client, const char *question) {
    if (lockstep_request_new(&chat) || lockstep_request_add_message(chat, "user", question) ||
        lockstep_request_set_integer(chat, "max_tokens", 200) ||
        lockstep_request_set_json(chat, "raw_reply", "false"))
        return false;
    struct sigaction before;
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt}, &before);
    lockstep_code code = lockstep_chat(client, chat, print_event, NULL);
    sigaction(SIGINT, &before, NULL);
    return code == LOCKSTEP_OK || code == LOCKSTEP_CANCELLED;
}

static bool print_last_row(void *n_ids, size_t row, const float *logits, size_t vocabulary) {
    size_t best = 0;
    for (size_t token = 1; token < vocabulary; token++)
        best = logits[token] > logits[best] ? token : best;
    if (row + 1 == *(size_t *)n_ids)
        printf("\nAfter the question's %zu tokens, the likeliest is %zu, with a logit of %g\n", row + 1, best,
               logits[best]);
    return true;
}

static bool score(lockstep_client *client, const char *question) {
    lockstep_request *request = NULL;
    uint32_t *ids = NULL;
    size_t n_ids = 0;
    bool failed = lockstep_tokenize(client, question, strlen(question), true, &ids, &n_ids) ||
                  lockstep_request_new(&request) || lockstep_request_set_ids(request, "ids", ids, n_ids) ||
                  lockstep_logits(client, request, print_last_row, &n_ids);
    lockstep_request_free(request);
    lockstep_free(ids);
    return !failed;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("usage: ask MODEL QUESTION\n", stderr);
        return 2;
    }
    lockstep_client *client = NULL;
    bool ok = lockstep_start(&client, argv[1], NULL) == LOCKSTEP_OK && answer(client, argv[2]) &&
              score(client, argv[2]);
    if (!ok)
        fprintf(stderr, "%s\n", lockstep_error());
    lockstep_request_free(chat);
    lockstep_close(client);
    return !ok;
}
