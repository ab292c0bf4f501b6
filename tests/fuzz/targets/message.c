/* A message between the daemon and a worker. One that decodes must survive a round trip, and goes on to the
 * code that checks its content. */
#include <stdlib.h>

#include "tests/fuzz/vocabulary.h"
#include "worker/batch.h"

static const lks_session plain = {.has_first = true,
                                  .has_last = true,
                                  .vocab = 40,
                                  .capacity = {.max_rows = 32},
                                  .shelves = {{.arena_slots = 4}},
                                  .sizes = {.context = 512}};

static void try_step(lks_step_message *step) {
    static const lks_job_yield yields[] = {{.sampled = 9}, {.sampled = LKS_TOKEN_NONE, .n_proposed = 3}};
    lks_session sessions[] = {plain, plain, plain};
    sessions[1].drafter_facts = sessions[2].drafter_facts = (lks_drafter_facts){
        .kind = LKS_DRAFTER_DFLASH, .most_drafts = 7, .context = 256, .reads_features = true};
    sessions[1].sizes.has_drafter = true;
    sessions[2].shelves[LKS_CHECKPOINTS] = (lks_shelf){.slot_bytes = 4096, .arena_slots = 2};
    sessions[2].sizes.n_seats = 2;
    for (size_t i = 0; i < LKS_COUNT(sessions); i++) {
        lks_batch batch = {0};
        lks_error err = {0};
        if (accepted(lks_batch_build(&batch, &sessions[i], step, yields, LKS_COUNT(yields), &err), &err)) {
            for (uint32_t at = 0; at < LKS_N_ITEMS(step->tokens, uint32_t); at++)
                CHECK(LKS_ITEMS(step->tokens, uint32_t)[at] < plain.vocab);
            for (uint32_t at = 0; at < LKS_N_ITEMS(batch.output_rows, uint32_t); at++) {
                CHECK(LKS_ITEMS(batch.output_rows, uint32_t)[at] < LKS_N_ITEMS(step->tokens, uint32_t));
                lks_batch_note_sample(&batch, at, 1);
            }
        }
        lks_batch_free(&batch);
    }
}

static void check_round_trip(uint32_t kind, const void *message) {
    const lks_record *record = lks_message_record(kind);
    lks_buffer first = {0}, second = {0};
    lks_error err;
    void *again = calloc(1, record->size + 1);
    CHECK(again && lks_codec_encode(&first, kind, record, message, &err));
    CHECK(lks_codec_decode(first.data, first.size, kind, record, again, &err));
    CHECK(lks_codec_encode(&second, kind, record, again, &err) && are_equal(&first, &second));
    lks_message_release(kind, again);
    lks_buffer_free(&first);
    lks_buffer_free(&second);
    free(again);
}

static void run(span input) {
    uint32_t kind = 0;
    lks_error err = {0};
    if (!accepted(lks_codec_kind(input.data, input.size, &kind, &err), &err) || kind >= LKS_MESSAGE_KINDS)
        return;
    const lks_record *record = lks_message_record(kind);
    void *message = calloc(1, record->size > 0 ? record->size : 1);
    CHECK(message);
    if (accepted(lks_codec_decode(input.data, input.size, kind, record, message, &err), &err)) {
        check_round_trip(kind, message);
        if (kind == LKS_MESSAGE_STEP)
            try_step(message);
        if (kind == LKS_MESSAGE_MODEL)
            try_tokenizer(&((lks_model_message *)message)->vocabulary, (span){"a b", 3});
    }
    lks_message_release(kind, message);
    free(message);
}

static void write_message(uint32_t kind, const void *message) {
    lks_buffer bytes = {0};
    lks_error err;
    CHECK(lks_codec_encode(&bytes, kind, lks_message_record(kind), message, &err));
    write_seed(&bytes);
    lks_buffer_free(&bytes);
}

#define VIEW(array) ((lks_buffer){.data = (char *)(array), .size = sizeof(array)})

static void write_steps(void) {
    static const lks_job jobs[] = {
        {.n_rows = 3, .feedback = LKS_NO_FEEDBACK, .n_outputs = 2, .next_token = 4},
        {.n_rows = 3,
         .feedback = LKS_NO_FEEDBACK,
         .n_outputs = 3,
         .next_token = LKS_TOKEN_NONE,
         .n_drafts = 2,
         .drafter_reads = true,
         .n_wanted = 4}};
    static const uint32_t tokens[] = {1, 2, 3, 0}, slots[] = {0, 3, 1}, masks[] = {7, 1};
    static const lks_token_use uses[] = {{.token = 9, .in_reply = 2}, {.token = 6, .bias = 4}};
    const lks_job decode = {.position = 64,
                            .n_rows = 1,
                            .n_outputs = 1,
                            .next_token = LKS_TOKEN_NONE,
                            .n_uses = 2,
                            .is_masked = true,
                            .sampling = {.temperature = 1, .repetition_penalty = 2},
                            .state = {.seat = 1}};
    for (size_t i = 0; i < LKS_COUNT(jobs); i++) {
        lks_job both[] = {jobs[i], decode};
        write_message(LKS_MESSAGE_STEP, &(lks_step_message){.jobs = VIEW(both),
                                                            .tokens = VIEW(tokens),
                                                            .slots = VIEW(slots),
                                                            .uses = VIEW(uses),
                                                            .masks = VIEW(masks)});
    }
}

static void write_seeds(void) {
    for (uint32_t kind = 0; kind < LKS_MESSAGE_KINDS; kind++) {
        void *zeroed = calloc(1, lks_message_record(kind)->size + 1);
        CHECK(zeroed);
        write_message(kind, zeroed);
        free(zeroed);
    }
    lks_model_message model = {.vocabulary = byte_vocabulary(true)};
    write_message(LKS_MESSAGE_MODEL, &model);
    lks_message_release(LKS_MESSAGE_MODEL, &model);
    write_steps();
}

const fuzz_target message_target = {"message", run, write_seeds};
