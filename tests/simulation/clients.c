/* Requests that arrive, share prefixes, pause and leave. */
#include "tests/simulation/world.h"

#include <string.h>

#include "daemon/kv/key.h"

/* Most prompts start as some earlier prompt or reply does. */
static void write_tokens(world *w, client *c, uint64_t salt) {
    const client *earlier = &w->clients[random_below(&w->seed, CLIENTS)];
    uint32_t n_shared = one_in(w, 4) ? 0 : random_below(&w->seed, MOST_ROWS + 1);
    memmove(c->tokens, earlier->tokens, n_shared * sizeof *c->tokens);
    for (uint32_t i = n_shared; i <= MOST_ROWS; i++)
        c->tokens[i] = random_below(&w->seed, 50000);
    c->hashes[0] = lks_mix64(salt + 1);
    for (uint32_t i = 0; i < MOST_ROWS; i++)
        c->hashes[i + 1] = lks_mix64(c->hashes[i] + c->tokens[i] + 1);
}

void arrive(world *w, client *c) {
    uint32_t context = w->layout.context, salt = one_in(w, 5);
    lks_seq_settings settings = {.n_prompt = 1 + random_below(&w->seed, one_in(w, 4) ? 40 : context - 1)};
    uint32_t n_prompt = settings.n_prompt, room = context - n_prompt;
    settings.end = n_prompt + random_below(&w->seed, one_in(w, 3) || room < 8 ? room : 8);
    settings.chunk = one_in(w, 6) ? 1 + random_below(&w->seed, 150) : 0;
    settings.path.threads = one_in(w, 8) ? random_below(&w->seed, 3) : 0;
    settings.reload = one_in(w, 8);
    settings.preempt = one_in(w, 10) ? 20 + random_below(&w->seed, 100) : 0;
    settings.is_private = one_in(w, 6);
    c->request = ++w->n_requests;
    settings.root = settings.is_private ? lks_key_of_loner(c->request) : lks_key_of_salt(&salt, sizeof salt);
    write_tokens(w, c, settings.is_private ? c->request + 1 : salt);
    c->stop_at =
        n_prompt + 1 +
        (one_in(w, 2) ? settings.end - n_prompt : random_below(&w->seed, settings.end + 1 - n_prompt));
    c->poison = one_in(w, 100) ? c->stop_at - 2 : NO_POISON;
    c->n_mishaps = 0;
    assert_non_null(c->seq = lks_sched_add(w->sched, c, &settings, c->tokens));
    c->drafts = c->poison == NO_POISON && one_in(w, 2);
    c->seq->is_never_queued = c->drafts && one_in(w, 3);
    c->seq->is_masked = c->seq->is_never_queued && one_in(w, 2);
    c->seq->draft_context = one_in(w, 4) ? random_below(&w->seed, context) : context;
    if (one_in(w, 8))
        c->seq->next_output = 0;
    if (one_in(w, 10))
        lks_sched_forget(w->sched, c->seq, one_in(w, 2));
}

void leave(world *w, client *c) {
    lks_sched_remove(w->sched, c->seq);
    c->seq = NULL;
}

void let_client_act(world *w, client *c) {
    if (!c->seq && one_in(w, 3))
        arrive(w, c);
    else if (c->seq && one_in(w, 150))
        leave(w, c);
    else if (c->seq && one_in(w, c->seq->is_paused ? 5 : 40))
        c->seq->is_paused = !c->seq->is_paused;
}

void take_outputs(world *w, const lks_sched_job *job, uint32_t n_kept) {
    lks_seq *seq = job->seq;
    client *c = seq ? seq->owner : NULL;
    uint32_t end = job->position + n_kept;
    if (!c || end <= seq->next_output)
        return;
    EXPECT(job->position <= seq->next_output, "request %u: row %u was skipped", c->request, seq->next_output);
    seq->next_output = end;
    if (end < seq->n_known)
        return;
    w->tally->accepted += n_kept - (job->n_rows - job->n_drafts);
    while (seq->n_known <= end && seq->n_known < c->stop_at)
        lks_sched_add_token(seq, c->tokens);
    if (seq->n_known == c->stop_at) {
        EXPECT(c->poison == NO_POISON, "request %u got past its poison", c->request);
        w->tally->finished++;
        leave(w, c);
        return;
    }
    uint32_t width = c->drafts && one_in(w, 2) ? random_below(&w->seed, LKS_MAX_DRAFTS + 1) : 0;
    *(w->layout.has_drafter ? &seq->n_wanted : &seq->n_drafts) = width;
    c->has_drafts = !w->layout.has_drafter;
    c->n_right = random_below(&w->seed, (w->layout.has_drafter ? job->n_wanted : width) + 1);
}

void take_drafts(const lks_sched_job *job) {
    if (job->seq && job->seq->owner && job->n_wanted > 0)
        ((client *)job->seq->owner)->has_drafts = true;
}
