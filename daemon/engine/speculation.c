/* Guesses that the daemon makes cost nothing, so their odds are learnt from every token, verified or not. A
 * worker's cost a pass, so the requests that have given up on them take turns to probe. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/engine/internal.h"

#define ROUND_TRIP_SECONDS 150e-6
#define GPU_FIXED_ROWS 48
#define CPU_FIXED_ROWS 6
#define NGRAM_HOPE 0.25f
#define DRAFTER_HOPE 0.65f
#define PROBE_WIDTH 2
#define MOST_PASS_GUESS 0.4 /* a large drafter may be on a faster device, so it gets its try */

static const lks_drafter_facts *drafter_of(const lks_engine *engine) {
    return &lks_supervisor_model(engine->supervisor)->drafter;
}

static lks_draft_source default_source(const lks_engine *engine) {
    const char *choice = engine->options->draft;
    return engine->layout->has_drafter            ? LKS_FROM_WORKER
           : choice && strcmp(choice, "off") == 0 ? LKS_FROM_NOWHERE
                                                  : LKS_FROM_NGRAM;
}

void lks_speculation_describe(lks_engine *engine) {
    const lks_drafter_facts *drafter = drafter_of(engine);
    lks_engine_model *model = &engine->model;
    if (default_source(engine) == LKS_FROM_WORKER) {
        static const char *const kinds[] = {[LKS_DRAFTER_DFLASH] = "dflash",
                                            [LKS_DRAFTER_MODEL] = "model",
                                            [LKS_DRAFTER_DSPARK] = "dspark",
                                            [LKS_DRAFTER_MTP] = "mtp"};
        model->drafter = kinds[drafter->kind];
        model->drafter_name = drafter->name;
        model->most_drafts = MIN(drafter->most_drafts, LKS_MAX_DRAFTS);
    } else {
        model->drafter = default_source(engine) == LKS_FROM_NGRAM ? "ngram" : "off";
        model->most_drafts = default_source(engine) == LKS_FROM_NGRAM ? LKS_MAX_DRAFTS : 0;
    }
}

bool lks_speculation_start(lks_engine *engine) {
    const lks_layout *layout = engine->layout;
    double weight_share =
        (double)drafter_of(engine)->weight_bytes / (double)MAX(engine->model.weight_bytes, 1);
    lks_pace *paces = engine->drafting.paces = calloc(layout->n_lanes, sizeof *paces);
    for (uint32_t l = 0; paces && l < layout->n_lanes; l++) {
        const lks_lane *lane = &layout->lanes[l];
        const lks_layout_worker *first = &layout->workers[lane->stages[0]];
        const lks_layout_worker *last = &layout->workers[lane->stages[lane->n_stages - 1]];
        paces[l].pass_guess = MIN(weight_share, MOST_PASS_GUESS);
        paces[l].chunk = lane->chunk;
        paces[l].drafter_hides_pause = lane->n_stages == 1;
        paces[l].steps.fixed_rows = first->is_gpu ? GPU_FIXED_ROWS : CPU_FIXED_ROWS;
        paces[l].drafts.fixed_rows = last->is_gpu ? GPU_FIXED_ROWS : CPU_FIXED_ROWS;
        paces[l].pause = ROUND_TRIP_SECONDS * ((first->n_layers == engine->model.n_layers) + !last->n_layers);
    }
    return paces != NULL;
}

bool lks_speculation_check(const lks_engine *engine, const lks_request_params *params, lks_error *err) {
    uint32_t width = params->draft_width;
    if (width > LKS_MAX_DRAFTS && width < LKS_DRAFT_AUTO)
        return lks_fail(err, LKS_EINVAL, "draft_width is %u, and the limit is %d", width, LKS_MAX_DRAFTS);
    if (width && width != LKS_DRAFT_OFF && !params->n_draft_tokens &&
        default_source(engine) == LKS_FROM_NOWHERE)
        return lks_fail(err, LKS_EINVAL, "draft_width needs a drafter, and the daemon has --draft off");
    return lks_check_tokens(&engine->model, "draft_tokens", params->draft_tokens, params->n_draft_tokens,
                            err);
}

/* ---- Guessing ---- */

static uint32_t n_generated(const lks_request *request) {
    return request->seq->n_known - request->seq->settings.n_prompt;
}

/* The most tokens that its source can guess now. *streak gets the right guesses that they follow. */
static uint32_t count_guesses(const lks_request *request, uint32_t *streak) {
    const lks_drafts *drafts = &request->drafts;
    uint32_t n_scripted = LKS_N_ITEMS(drafts->script, uint32_t), n_done = n_generated(request);
    *streak = 0;
    if (drafts->source == LKS_FROM_WORKER)
        return request->engine->model.most_drafts;
    if (drafts->source == LKS_FROM_NGRAM && drafts->ngram.length > 0) {
        *streak = drafts->ngram.length - LKS_NGRAM_LEAST;
        return LKS_MAX_DRAFTS;
    }
    *streak = drafts->streak;
    return n_done >= n_scripted ? 0 : MIN(n_scripted - n_done, LKS_MAX_DRAFTS);
}

static uint32_t guess(const lks_request *request, uint32_t ahead) {
    const lks_drafts *drafts = &request->drafts;
    if (drafts->source == LKS_FROM_NGRAM)
        return lks_ngram_guess(&drafts->ngram, LKS_ITEMS(request->tokens, uint32_t), ahead);
    return LKS_ITEMS(drafts->script, uint32_t)[n_generated(request) + ahead];
}

static lks_draft_price worker_price(const lks_engine *engine) {
    return drafter_of(engine)->is_sequential ? LKS_DRAFTS_ONE_BY_ONE : LKS_DRAFTS_IN_ONE_PASS;
}

static uint32_t probe_width(const lks_engine *engine) {
    return drafter_of(engine)->is_sequential || engine->model.most_drafts < PROBE_WIDTH ? 1 : PROBE_WIDTH;
}

static uint32_t choose_width(const lks_request *request, const lks_pace *pace) {
    const lks_drafts *drafts = &request->drafts;
    uint32_t streak, most = count_guesses(request, &streak);
    if (drafts->width || most == 0)
        return MIN(drafts->width, most);
    lks_draft_price price =
        drafts->source == LKS_FROM_WORKER ? worker_price(request->engine) : LKS_DRAFTS_FREE;
    return lks_choose_width(pace, price, &drafts->odds, streak, most);
}

static void prepare(lks_request *request, const lks_pace *pace) {
    lks_seq *seq = request->seq;
    uint32_t width = choose_width(request, pace);
    if (request->drafts.source == LKS_FROM_WORKER) {
        seq->n_wanted = MIN(width, lks_spare_rows(pace));
        return;
    }
    for (seq->n_drafts = 0; seq->n_drafts < width; seq->n_drafts++)
        request->drafts.tokens[seq->n_drafts] = guess(request, seq->n_drafts);
}

/* ---- A request ---- */

bool lks_drafts_open(lks_request *request, const lks_request_params *params) {
    lks_engine *engine = request->engine;
    lks_drafts *drafts = &request->drafts;
    uint32_t width = params->draft_width ? params->draft_width : engine->options->draft_width;
    if (width == LKS_DRAFT_OFF || request->max_tokens < 2)
        return true;
    drafts->source = params->n_draft_tokens ? LKS_FROM_REQUEST : default_source(engine);
    drafts->width = width == LKS_DRAFT_AUTO || drafts->source == LKS_FROM_NOWHERE ? 0 : width;
    drafts->odds.shared = &engine->drafting.records[drafts->source];
    drafts->odds.hope = drafts->source == LKS_FROM_NGRAM ? NGRAM_HOPE : DRAFTER_HOPE;
    if (drafts->source == LKS_FROM_NGRAM)
        return lks_ngram_open(&drafts->ngram, (uint32_t)params->n_prompt,
                              (uint32_t)params->n_prompt + request->max_tokens);
    size_t n_scripted = MIN(params->n_draft_tokens, request->max_tokens);
    return lks_buffer_append(&drafts->script, params->draft_tokens, n_scripted * sizeof(uint32_t));
}

/* It has no lane yet, so the first that verifies stands in. */
void lks_drafts_begin(lks_request *request) {
    const lks_engine *engine = request->engine;
    uint32_t lane = 0;
    while (!(engine->layout->lanes[lane].roles & LKS_ROLE_VERIFY))
        lane++;
    request->seq->is_masked = request->events.write_masks != NULL;
    request->seq->is_never_queued = request->drafts.width > 0 || request->seq->is_masked;
    if (request->drafts.source == LKS_FROM_WORKER) {
        request->seq->draft_context = drafter_of(engine)->context;
        prepare(request, &engine->drafting.paces[lane]);
    }
}

void lks_drafts_close(lks_drafts *drafts) {
    lks_ngram_close(&drafts->ngram);
    lks_buffer_free(&drafts->script);
}

static void learn(lks_request *request, uint32_t token) {
    lks_drafts *drafts = &request->drafts;
    uint32_t streak;
    if (drafts->source == LKS_FROM_WORKER || count_guesses(request, &streak) == 0)
        return;
    bool was_right = guess(request, 0) == token;
    lks_odds_note(&drafts->odds, streak, was_right);
    drafts->streak = was_right ? streak + 1 : 0;
}

/* A right draft casts doubt on the record that made everyone give up, and earns another try at once. */
static void end_probe(lks_request *request) {
    lks_drafts *drafts = &request->drafts;
    lks_pace *pace = &request->engine->drafting.paces[request->seq->lane];
    pace->idle_tokens = 0;
    pace->n_misses = drafts->is_block_open ? 0 : pace->n_misses + 1;
    if (drafts->is_block_open)
        lks_record_fade(drafts->odds.shared);
    drafts->is_probing = drafts->is_block_open && !lks_is_hopeful(&drafts->odds, 0);
}

bool lks_drafts_judge(lks_request *request, const lks_job *job, uint32_t index, uint32_t token) {
    lks_drafts *drafts = &request->drafts;
    lks_draft_books *books = &request->engine->drafting;
    if (job->n_drafts > 0 && index > 0 && !drafts->is_block_open)
        return false;
    if (request->seq->next_output + 1 == request->seq->n_known)
        learn(request, token);
    if (index >= job->n_drafts)
        return true;
    if (index == 0) {
        drafts->counts.cycles++;
        drafts->counts.rejected += job->n_drafts;
        books->cycles++;
        books->drafted += job->n_drafts;
    }
    drafts->is_block_open = token == drafts->tokens[index];
    drafts->counts.accepted += drafts->is_block_open;
    drafts->counts.rejected -= drafts->is_block_open;
    books->accepted += drafts->is_block_open;
    if (drafts->source == LKS_FROM_WORKER)
        lks_odds_note(&drafts->odds, index, drafts->is_block_open);
    if (drafts->is_probing && index == 0)
        end_probe(request);
    return true;
}

void lks_drafts_note_token(lks_request *request) {
    lks_drafts *drafts = &request->drafts;
    if (drafts->source == LKS_FROM_NGRAM)
        lks_ngram_look_up(&drafts->ngram, LKS_ITEMS(request->tokens, uint32_t), request->seq->n_known);
}

/* ---- A step ---- */

static lks_request *drafting_owner(const lks_sched_job *job) {
    lks_request *request = job->seq && job->samples ? job->seq->owner : NULL;
    return request && request->drafts.source != LKS_FROM_NOWHERE ? request : NULL;
}

/* The job's request, if it could have had drafts from the worker and the controller chose none. */
static lks_request *idle_owner(const lks_sched_job *job) {
    lks_request *request = drafting_owner(job);
    bool is_idle = request && request->drafts.source == LKS_FROM_WORKER && request->drafts.width == 0 &&
                   job->seq->n_wanted == 0 && job->seq->n_known + PROBE_WIDTH < job->seq->draft_context;
    return is_idle ? request : NULL;
}

/* The lane counts idle tokens, because most replies end before a probe of their own would be due. */
static void plan_probes(lks_engine *engine, const lks_sched_step *step, lks_pace *pace) {
    const lks_sched_job *end = step->jobs + step->n_jobs;
    uint32_t n_idle = 0, width = probe_width(engine);
    bool is_probing = false;
    for (const lks_sched_job *job = step->jobs; job < end; job++) {
        n_idle += idle_owner(job) != NULL;
        is_probing |= idle_owner(job) && idle_owner(job)->drafts.is_probing;
    }
    if (n_idle == 0 || lks_spare_rows(pace) == 0)
        return;
    pace->idle_tokens += n_idle;
    bool is_due = !is_probing && pace->idle_tokens >= lks_probe_interval(pace, worker_price(engine), width);
    uint32_t turn = is_due ? pace->n_probes++ % n_idle : n_idle, place = 0;
    for (const lks_sched_job *job = step->jobs; job < end; job++) {
        lks_request *request = idle_owner(job);
        if (!request)
            continue;
        if (place++ == turn) {
            request->drafts.is_probing = true;
            lks_record_fade(&request->drafts.odds.own);
        }
        if (request->drafts.is_probing && job->n_wanted == 0)
            job->seq->n_wanted = width;
    }
}

void lks_speculation_after_sampling(lks_engine *engine, const lks_sched_step *step, double seconds) {
    const lks_sched_job *end = step->jobs + step->n_jobs;
    uint32_t rows = 0, n_streams = 0, n_hopeful = 0, streak;
    uint64_t keys = 0;
    bool only_decodes = true;
    for (const lks_sched_job *job = step->jobs; job < end; job++) {
        const lks_request *request = drafting_owner(job);
        rows += job->n_rows;
        keys += job->position + job->n_rows;
        n_streams += job->samples;
        n_hopeful +=
            request && count_guesses(request, &streak) && lks_is_hopeful(&request->drafts.odds, streak);
        only_decodes &= job->samples && job->n_rows == 1 + job->n_drafts;
    }
    lks_pace *pace = &engine->drafting.paces[step->lane];
    if (n_streams == 0)
        return;
    if (only_decodes)
        lks_costs_note(&pace->steps, keys, rows, seconds);
    pace->n_streams = n_streams;
    pace->n_hopeful = n_hopeful;
    pace->keys = keys;
    for (const lks_sched_job *job = step->jobs; job < end; job++)
        if (drafting_owner(job))
            prepare(drafting_owner(job), pace);
    plan_probes(engine, step, pace);
}

bool lks_speculation_after_drafting(lks_engine *engine, const lks_sched_step *step,
                                    const lks_result_message *result) {
    const uint32_t *tokens = LKS_ITEMS(result->drafts, uint32_t);
    uint32_t n_drafts = 0, n_drafting = 0, widest = 0;
    for (const lks_sched_job *job = step->jobs; job < step->jobs + step->n_jobs; job++) {
        n_drafts += job->n_wanted;
        n_drafting += job->n_wanted > 0;
        widest = job->n_wanted > widest ? job->n_wanted : widest;
    }
    if (n_drafts != LKS_N_ITEMS(result->drafts, uint32_t))
        return false;
    for (uint32_t i = 0; i < n_drafts; i++)
        if (tokens[i] >= engine->model.vocab)
            return false;
    lks_pace *pace = &engine->drafting.paces[step->lane];
    if (widest == 0) {
        lks_costs_age(&pace->drafts);
        return true;
    }
    for (const lks_sched_job *job = step->jobs; job < step->jobs + step->n_jobs; tokens += job++->n_wanted) {
        if (!drafting_owner(job) || job->n_wanted == 0)
            continue;
        memcpy(drafting_owner(job)->drafts.tokens, tokens, job->n_wanted * sizeof *tokens);
    }
    double seconds =
        (double)(result->draft_nanoseconds + (step->samples_here ? 0 : result->other_nanoseconds)) /
        NANOSECONDS;
    if (drafter_of(engine)->is_sequential)
        lks_costs_note(&pace->drafts, pace->keys, n_drafting, seconds / widest);
    else
        lks_costs_note(&pace->drafts, pace->keys, n_drafts + n_drafting, seconds);
    return true;
}
