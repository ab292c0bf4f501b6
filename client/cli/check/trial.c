#include "client/cli/check/trial.h"

#include "client/cli/seeded_ids.h"

/* Its mask changes with nearly every token. */
#define ENDLESS_JSON                                                                                         \
    "{\"type\": \"json_schema\", \"schema\": {\"type\": \"array\", \"minItems\": 100000, \"items\": "        \
    "{\"type\": [\"string\", \"boolean\", \"integer\"], \"maxLength\": 20, \"minimum\": 0, \"maximum\": "    \
    "99}}}"

static uint32_t prompt_length(const lks_trial *trial) {
    if (trial->way.n_prompt)
        return trial->way.n_prompt;
    return trial->way.decodes ? trial->reference->n_prompt : trial->reference->n_rows;
}

static uint32_t first_row(const lks_trial *trial) {
    return trial->way.last_row_only ? prompt_length(trial) - 1 : 0;
}

static uint32_t generated_length(const lks_trial *trial) {
    uint32_t all = trial->way.decodes ? trial->reference->n_rows - prompt_length(trial) + 1 : 0;
    return trial->way.max_tokens > 0 && trial->way.max_tokens < all ? trial->way.max_tokens : all;
}

static uint32_t end_row(const lks_trial *trial) {
    return trial->way.decodes ? prompt_length(trial) + generated_length(trial) - 1 : trial->reference->n_rows;
}

static bool describe_way(json_t *sequence, const lks_way *way, lks_error *err) {
    json_t *path = json_pack("{sbsbsbsbsbsIss*}", "cold_experts", way->cold_experts, "shuffle_reads",
                             way->shuffle_reads, "plain", way->plain, "avx512", !way->no_avx512, "reload",
                             way->reload, "preempt", (json_int_t)way->preempt, "from", way->from);
    return lks_json_set(sequence, "path", path, err) &&
           (!way->chunk || lks_json_set(path, "chunk", json_integer(way->chunk), err)) &&
           (!way->threads || lks_json_set(path, "threads", json_integer(way->threads), err)) &&
           (!way->graphs || lks_json_set(path, "graphs", json_boolean(way->graphs == LKS_GRAPHS_ON), err));
}

/* Every stage of the sampler is in use. */
static bool describe_sampling(json_t *sequence, uint64_t seed, lks_error *err) {
    json_t *fields = json_pack("{sf si sf sf sf sf sf sI}", "temperature", 1.25, "top_k", 200, "top_p", 0.98,
                               "min_p", 0.0001, "repetition_penalty", 1.125, "frequency_penalty", 0.25,
                               "presence_penalty", 0.5, "seed", (json_int_t)(seed >> 1));
    return json_object_update_new(sequence, fields) == 0 || lks_out_of_memory(err);
}

static bool describe_reply(json_t *sequence, const lks_trial *trial, uint32_t vocabulary) {
    const lks_reference *reference = trial->reference;
    const lks_way *way = &trial->way;
    json_t *last = json_array_get(reference->ids, end_row(trial));
    return (!reference->sampled || describe_sampling(sequence, reference->seed, NULL)) &&
           (!reference->loops ||
            lks_json_set(sequence, "logit_bias", json_pack("{sisi}", "0", 100, "1", 100), NULL)) &&
           (!way->stops ||
            (lks_json_set(sequence, "stop_token_ids", json_pack("[O]", last), NULL) &&
             lks_json_set(sequence, "max_tokens", json_integer(lks_reply_length(reference)), NULL))) &&
           lks_guess_describe(&way->guess, reference->ids, prompt_length(trial), vocabulary, sequence, NULL);
}

json_t *lks_trial_describe(const lks_trial *trial, uint32_t vocabulary) {
    const lks_reference *reference = trial->reference;
    json_t *sequence = json_pack("{s[]sIsbss*}", "ids", "max_tokens", (json_int_t)generated_length(trial),
                                 "prompt_rows", !trial->way.last_row_only, "cache_salt", trial->way.salt);
    json_t *ids = json_object_get(sequence, "ids");
    bool ok = describe_way(sequence, &trial->way, NULL) &&
              (!trial->way.decodes || describe_reply(sequence, trial, vocabulary));
    for (uint32_t i = 0; ok && i < prompt_length(trial); i++)
        ok = json_array_append(ids, json_array_get(reference->ids, i)) == 0;
    if (ok)
        return sequence;
    json_decref(sequence);
    return NULL;
}

/* A reply that lacks rows must not pass for one whose rows are equal. */
static bool check_shape(const lks_trial *trial, const json_t *result, lks_error *err) {
    size_t rows = json_array_size(json_object_get(result, "digests"));
    size_t tokens = json_array_size(json_object_get(result, "tokens"));
    uint32_t wanted = end_row(trial) - first_row(trial);
    /* Where a token ends the reply, another length is a difference, which compare() finds. */
    return trial->way.stops || (rows == wanted && tokens == generated_length(trial)) ||
           lks_fail(err, LKS_EINTERNAL, "the daemon returned %zu rows and %zu tokens, not %u and %u", rows,
                    tokens, wanted, generated_length(trial));
}

static bool fetch(const lks_trial *trials, size_t count, lks_session *session, json_t **results,
                  lks_error *err) {
    json_t *body = json_pack("{sss[]}", "format", "digests", "sequences"), *reply = NULL;
    bool ok = !trials->reference->is_json ||
              lks_json_set(body, "response_format", lks_json_parse(ENDLESS_JSON), err);
    for (size_t i = 0; ok && i < count; i++)
        ok = json_array_append_new(json_object_get(body, "sequences"),
                                   lks_trial_describe(&trials[i], session->facts.vocabulary)) == 0 ||
             lks_out_of_memory(err);
    ok = ok && lks_call(session->channel, LKS_LOGITS_ROUTE, body, &reply, err);
    *results = json_incref(json_object_get(reply, "sequences"));
    for (size_t i = 0; ok && i < count; i++)
        ok = check_shape(&trials[i], json_array_get(*results, i), err);
    json_decref(body);
    json_decref(reply);
    return ok;
}

bool lks_reference_run(lks_reference *reference, lks_session *session, lks_error *err) {
    if (reference->digests)
        return true;
    uint64_t state = reference->seed;
    if (!(reference->ids = lks_seeded_ids(&state, reference->n_prompt, session->facts.vocabulary)))
        return lks_out_of_memory(err);
    json_t *results = NULL;
    bool ok = fetch(&(lks_trial){reference, {.chunk = !reference->prefills, .decodes = true}}, 1, session,
                    &results, err);
    json_t *result = json_array_get(results, 0);
    if (ok && json_array_extend(reference->ids, json_object_get(result, "tokens")) != 0)
        ok = lks_out_of_memory(err);
    if (ok)
        reference->digests = json_incref(json_object_get(result, "digests"));
    json_decref(results);
    return ok;
}

void lks_reference_compare(const lks_reference *reference, const lks_reference *other,
                           lks_comparison *comparison) {
    comparison->rows += other->n_rows;
    for (uint32_t row = 0; !comparison->culprit && row < reference->n_rows; row++) {
        bool same_logits =
            json_equal(json_array_get(reference->digests, row), json_array_get(other->digests, row));
        if (same_logits &&
            json_equal(json_array_get(reference->ids, row + 1), json_array_get(other->ids, row + 1)))
            continue;
        comparison->culprit = reference;
        comparison->position = row;
        comparison->in_sampling = same_logits;
    }
}

void lks_reference_free(lks_reference *reference) {
    json_decref(reference->ids);
    json_decref(reference->digests);
}

bool lks_reference_plant(const lks_reference *reference, uint32_t n_prompt, uint32_t n_same, const char *salt,
                         lks_session *session, lks_error *err) {
    json_t *ids = json_array(), *reply = NULL;
    json_t *body = json_pack("{s[{sOsiss}]}", "sequences", "ids", ids, "max_tokens", 1, "cache_salt", salt);
    bool ok = body != NULL;
    for (uint32_t i = 0; ok && i < n_prompt; i++) {
        json_int_t id = json_integer_value(json_array_get(reference->ids, i)) + (i >= n_same);
        ok = json_array_append_new(ids, json_integer(id % session->facts.vocabulary)) == 0;
    }
    ok = ok ? lks_call(session->channel, LKS_LOGITS_ROUTE, body, &reply, err) : lks_out_of_memory(err);
    json_decref(ids);
    json_decref(body);
    json_decref(reply);
    return ok;
}

static void count_drafts(const lks_trial *trial, const json_t *result, lks_comparison *comparison) {
    uint64_t accepted = lks_json_count(result, "accepted"),
             drafted = accepted + lks_json_count(result, "rejected");
    lks_draft_tally foreseen = lks_guess_foresee(&trial->way.guess, generated_length(trial));
    comparison->drafts.accepted += accepted;
    comparison->drafts.drafted += drafted;
    comparison->missing_drafts.accepted += foreseen.accepted > accepted ? foreseen.accepted - accepted : 0;
    comparison->missing_drafts.drafted += foreseen.drafted > drafted ? foreseen.drafted - drafted : 0;
    uint32_t steps = generated_length(trial) - (uint32_t)foreseen.accepted;
    comparison->longest_steps = steps > comparison->longest_steps ? steps : comparison->longest_steps;
}

static void compare(const lks_trial *trial, const json_t *result, lks_comparison *comparison) {
    const lks_reference *reference = trial->reference;
    const json_t *digests = json_object_get(result, "digests"), *tokens = json_object_get(result, "tokens");
    comparison->cached_tokens += lks_json_count(result, "cached_tokens");
    comparison->rows += json_array_size(digests);
    count_drafts(trial, result, comparison);
    for (uint32_t row = first_row(trial); !comparison->culprit && row < end_row(trial); row++) {
        bool same_logits = json_equal(json_array_get(digests, row - first_row(trial)),
                                      json_array_get(reference->digests, row));
        bool samples = trial->way.decodes && row + 1 >= prompt_length(trial);
        if (same_logits && (!samples || json_equal(json_array_get(tokens, row + 1 - prompt_length(trial)),
                                                   json_array_get(reference->ids, row + 1))))
            continue;
        comparison->culprit = reference;
        comparison->position = row;
        comparison->in_sampling = same_logits;
    }
    if (!comparison->culprit && json_array_size(digests) > end_row(trial) - first_row(trial)) {
        comparison->culprit = reference; /* It ran past its stop token. */
        comparison->position = end_row(trial);
    }
}

bool lks_trials_run(const lks_trial *trials, size_t count, lks_session *session, lks_comparison *comparison,
                    lks_error *err) {
    for (size_t i = 0; i < count; i++)
        if (!lks_reference_run(trials[i].reference, session, err))
            return false;
    if (!lks_session_refresh(session, err))
        return false;
    uint64_t steps_before = session->facts.steps;
    json_t *results = NULL;
    bool ok = fetch(trials, count, session, &results, err) && lks_session_refresh(session, err);
    for (size_t i = 0; ok && i < count; i++)
        compare(&trials[i], json_array_get(results, i), comparison);
    comparison->steps += session->facts.steps - steps_before;
    json_decref(results);
    return ok;
}
