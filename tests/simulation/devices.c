/* Workers and a disk that do what they are told, at their own pace, and fail now and then. */
#include "tests/simulation/world.h"

#include <string.h>

#define GARBAGE 0xBAD

static page *slot_of(world *w, uint32_t index, lks_slot_class class, uint32_t slot) {
    bool is_mirror = w->layout.workers[index].device_slots > 0;
    const lks_kv_pool *pool =
        is_mirror ? lks_sched_mirror(w->sched, class, index) : lks_sched_arena(w->sched, class);
    EXPECT(slot < lks_kv_pool_counts(pool).total, "slot %u does not exist", slot);
    return is_mirror ? &w->workers[index].slots[class][slot] : &w->arena[class][slot];
}

/* ---- Steps ---- */

/* Rows of rejected drafts lie past those that a page is said to hold, so they count for nothing. */
static void record_job(const world *w, sent_job *sent, const lks_sched_step *step, uint32_t index) {
    const lks_sched_job *job = &step->jobs[index];
    const lks_seq *seq = job->seq;
    const client *c = seq->owner;
    uint32_t end = job->position + job->n_rows, n_certain = job->n_rows - job->n_drafts;
    EXPECT(!seq->is_paused && seq->settings.path.threads == step->path.threads, "it is in the wrong step");
    EXPECT(n_certain > 0 && (!seq->settings.chunk || n_certain <= seq->settings.chunk), "%u rows", n_certain);
    EXPECT(end <= seq->settings.end && job->n_drafts <= seq->n_drafts, "rows past the end");
    EXPECT(job->feedback == LKS_NO_FEEDBACK
               ? job->position + n_certain <= seq->n_known
               : job->position == seq->n_known && job->n_rows == 1 && step->samples_here,
           "a row without a token");
    EXPECT(job->drafts_from ? !c->has_drafts && !seq->is_masked && step->is_at_last_stage
                            : !job->n_drafts || c->has_drafts,
           "drafts without tokens");
    EXPECT(!job->n_wanted || (job->drafter_reads && end + job->n_wanted + 1 <= seq->draft_context),
           "drafts past the drafter's context");
    EXPECT(!w->layout.drafter_reads_features || job->drafter_reads, "features are lost");
    *sent = (sent_job){.job = *job,
                       .request = c->request,
                       .is_poisoned = job->position <= c->poison && c->poison < end,
                       .n_kept = n_certain + (job->n_drafts < c->n_right ? job->n_drafts : c->n_right)};
    uint32_t marks[] = {job->position, job->position + sent->n_kept, job->position - job->n_lagging};
    uint64_t *states[] = {sent->before, sent->after, sent->read_before};
    for (size_t i = 0; i < LKS_COUNT(marks); i++)
        for (uint32_t p = 0, edge = LKS_PAGE_ROWS; p < MOST_PAGES; p++, edge += LKS_PAGE_ROWS)
            states[i][p] =
                marks[i] > edge - LKS_PAGE_ROWS ? c->hashes[marks[i] < edge ? marks[i] : edge] : GARBAGE;
    uint32_t save_at = step->states[index].save_at;
    sent->rings_before = c->hashes[marks[0]];
    sent->rings_after = c->hashes[marks[1]];
    sent->rings_read_before = c->hashes[marks[2]];
    sent->rings_saved = save_at <= marks[1] ? c->hashes[save_at] : GARBAGE;
    w->tally->saves_rejected += save_at > marks[1];
}

static uint32_t pages_of(const lks_sched_job *job) {
    return lks_job_pages(job->position, job->n_rows, job->n_wanted);
}

static void send_to_stage(world *w, const lks_sched_step *step) {
    worker *to = &w->workers[step->worker];
    EXPECT(!to->is_down && to->n_steps < MOST_STEPS, "worker %u cannot take a step", step->worker);
    to->steps[to->n_steps++] = step->index;
    memcpy(to->tables[step->index], step->slots, step->n_slots * sizeof *step->slots);
    memcpy(to->states[step->index], step->states, step->n_jobs * sizeof *step->states);
}

static void send_step(world *w, const lks_sched_step *step) {
    sent_step *sent = &w->steps[step->index];
    EXPECT(!sent->is_under_way && step->n_jobs <= w->layout.parallel, "too many steps or jobs");
    for (size_t i = 0; i < MOST_STEPS && !step->is_at_last_stage; i++)
        EXPECT(!w->steps[i].is_under_way || w->steps[i].handoff != step->handoff,
               "a hand-off buffer is shared");
    uint32_t n_rows = 0;
    for (uint32_t j = 0; j < step->n_jobs; j++) {
        record_job(w, &sent->jobs[j], step, j);
        n_rows += step->jobs[j].n_rows;
    }
    EXPECT(n_rows <= w->layout.lanes[0].chunk || n_rows <= w->layout.parallel, "%u rows in a step", n_rows);
    sent->n_jobs = step->n_jobs;
    sent->handoff = step->handoff;
    sent->is_under_way = true;
    send_to_stage(w, step);
}

static void keep_features(worker *self, const sent_job *sent) {
    const lks_sched_job *job = &sent->job;
    for (uint32_t row = job->position - job->n_lagging; row < job->position; row++)
        EXPECT(self->deferred[row % LKS_PAGE_ROWS].request == sent->request &&
                   self->deferred[row % LKS_PAGE_ROWS].end == row + 1,
               "request %u has lost the features of row %u", sent->request, row);
    if (job->defers_reading)
        self->deferred[job->position % LKS_PAGE_ROWS] = (deferred_row){sent->request, job->position + 1};
}

static void check_states(const lks_job_state *states, const sent_step *step) {
    for (uint32_t j = 0; j < step->n_jobs; j++) {
        const lks_job_state *own = &states[j];
        const lks_sched_job *job = &step->jobs[j].job;
        EXPECT(own->seat < MOST_SEATS && !(own->restores && job->n_lagging) &&
                   own->save_at % LKS_CHECKPOINT_ROWS == 0 &&
                   (!own->save_at ||
                    (own->save_at > job->position && own->save_at <= job->position + job->n_rows)),
               "a worker would refuse the job");
        for (const lks_job_state *other = states; other < states + step->n_jobs; other++) {
            EXPECT(other == own || other->seat != own->seat, "a seat is shared");
            EXPECT(!own->save_at || ((other == own || !other->save_at || other->to != own->to) &&
                                     (!other->restores || other->from != own->to)),
                   "a checkpoint is named while it is saved");
        }
    }
}

static void run_rings(world *w, uint32_t index, const sent_job *sent, lks_job_state state, uint32_t layer) {
    uint64_t *rings = &w->workers[index].seats[state.seat].layers[layer];
    uint32_t position = sent->job.position - (layer == DRAFTER ? sent->job.n_lagging : 0);
    if (state.restores)
        *rings = slot_of(w, index, LKS_CHECKPOINTS, state.from)->layers[layer];
    EXPECT(position == 0 ||
               *rings == (layer == DRAFTER ? sent->rings_read_before : sent->rings_before) + layer,
           "request %u reads wrong rings at row %u, layer %u", sent->request, position, layer);
    *rings = sent->rings_after + layer;
    if (state.save_at)
        slot_of(w, index, LKS_CHECKPOINTS, state.to)->layers[layer] = sent->rings_saved + layer;
}

static void run_job(world *w, uint32_t index, const sent_job *sent, const uint32_t *slots,
                    lks_job_state state) {
    const lks_layout_worker *shape = &w->layout.workers[index];
    const lks_sched_job *job = &sent->job;
    if (job->feedback != LKS_NO_FEEDBACK && shape->n_layers > 0) {
        const sent_step *last = &w->workers[index].last_run;
        const sent_job *source = &last->jobs[job->feedback];
        EXPECT(job->feedback < last->n_jobs && source->request == sent->request && !source->job.n_drafts &&
                   source->job.position + source->job.n_rows == job->position,
               "feedback from the wrong job");
    }
    if (job->drafts_from) {
        const sent_step *last = &w->workers[index].last_run;
        const sent_job *source = &last->jobs[job->drafts_from - 1];
        EXPECT(job->drafts_from <= last->n_jobs && source->request == sent->request &&
                   job->n_drafts <= source->job.n_wanted &&
                   source->job.position + source->n_kept == job->position,
               "drafts from the wrong job");
        w->tally->drafts_fed_back++;
    }
    bool drafter_reads = shape->has_drafter && job->drafter_reads && !job->defers_reading;
    uint32_t end = shape->first_layer + shape->n_layers + drafter_reads;
    if (shape->has_drafter && w->layout.drafter_reads_features)
        keep_features(&w->workers[index], sent);
    for (uint32_t layer = shape->first_layer; lks_has_rings(&w->layout) && layer < end; layer++)
        run_rings(w, index, sent, state, layer);
    for (uint32_t p = 0; p < pages_of(job); p++) {
        for (uint32_t layer = shape->first_layer; layer < end; layer++) {
            uint64_t *rows = &slot_of(w, index, LKS_PAGES, slots[p])->layers[layer];
            uint64_t before = layer == DRAFTER ? sent->read_before[p] : sent->before[p];
            EXPECT(before == GARBAGE || *rows == before + layer,
                   "request %u reads wrong rows in page %u, layer %u", sent->request, p, layer);
            *rows = sent->after[p] + layer;
        }
    }
}

static void run_step(world *w, uint32_t index) {
    worker *self = &w->workers[index];
    const sent_step *step = &w->steps[self->steps[self->n_run]];
    const lks_job_state *states = self->states[self->steps[self->n_run]];
    const uint32_t *slots = self->tables[self->steps[self->n_run++]];
    if (lks_has_rings(&w->layout))
        check_states(states, step);
    for (const sent_job *sent = step->jobs; sent < step->jobs + step->n_jobs; sent++) {
        if (sent->is_poisoned) {
            kill_worker(w, index, false);
            return;
        }
        run_job(w, index, sent, slots, states[sent - step->jobs]);
        slots += pages_of(&sent->job);
    }
    self->last_run = *step;
}

/* Where the step also drafts, anything may happen between its outputs and its end. */
static void answer(world *w, uint32_t index) {
    worker *self = &w->workers[index];
    const lks_sched_step *step = lks_sched_step_at(w->sched, index, 0);
    EXPECT(step && step->index == self->steps[0], "the steps of worker %u are out of order", index);
    if (step->samples_here && !step->has_sampled) {
        for (uint32_t j = 0; j < step->n_jobs; j++)
            take_outputs(w, &step->jobs[j], w->steps[step->index].jobs[j].n_kept);
        lks_sched_end_sampling(w->sched, index);
        if (w->layout.workers[index].has_drafter && one_in(w, 2))
            return;
    }
    for (uint32_t j = 0; step->is_at_last_stage && j < step->n_jobs; j++)
        take_drafts(&step->jobs[j]);
    const lks_sched_step *next = lks_sched_end_stage(w->sched, index).next;
    w->steps[self->steps[0]].is_under_way = next != NULL;
    memmove(self->steps, self->steps + 1, --self->n_steps * sizeof *self->steps);
    self->n_run--;
    if (next)
        send_to_stage(w, next);
}

/* ---- Copies ---- */

/* A copy reads its source at any time between its start and its end, so that may not change. */
static void move_pages(world *w, uint32_t index, uint32_t at, bool is_ending) {
    worker *self = &w->workers[index];
    const lks_layout_worker *shape = &w->layout.workers[index];
    const lks_sched_copy *copy = &self->copies[at];
    size_t bytes = (shape->n_layers + shape->has_drafter) * sizeof(uint64_t);
    for (uint32_t i = 0; i < copy->n_pages; i++) {
        lks_page_copy move = copy->pages[i];
        uint64_t *device = slot_of(w, index, move.slot_class, move.device_slot)->layers + shape->first_layer;
        uint64_t *arena = w->arena[move.slot_class][move.arena_slot].layers + shape->first_layer;
        uint64_t *source = copy->to_arena ? device : arena, *seen = self->sources[at][i].layers;
        EXPECT(!is_ending || memcmp(seen, source, bytes) == 0, "a page changed under its copy");
        memcpy(!is_ending ? seen : copy->to_arena ? arena : device, source, bytes);
    }
}

static void end_copy(world *w, uint32_t index) {
    worker *self = &w->workers[index];
    move_pages(w, index, 0, true);
    self->n_copies--;
    memmove(self->copies, self->copies + 1, self->n_copies * sizeof *self->copies);
    memmove(self->sources, self->sources + 1, self->n_copies * sizeof *self->sources);
    lks_sched_end_copy(w->sched, index);
}

/* ---- The disk ---- */

static disk_entry *place_of(world *w, lks_digest key) {
    return &w->disk[key.low % DISK_ENTRIES];
}

bool disk_has(void *context, lks_digest key) {
    const disk_entry *entry = place_of(context, key);
    return entry->is_there && lks_same_digest(entry->key, key);
}

static void end_disk_task(world *w, uint32_t at) {
    disk_task task = w->tasks[at];
    w->tasks[at] = w->tasks[--w->n_tasks];
    page *in_arena = &w->arena[task.page.slot_class][task.page.arena_slot];
    disk_entry *entry = place_of(w, task.page.key);
    if (task.is_write) {
        EXPECT(memcmp(in_arena, &task.source, sizeof *in_arena) == 0, "a page changed while it was written");
        if (!one_in(w, 10))
            *entry = (disk_entry){task.page.key, *in_arena, true, one_in(w, 10)};
        lks_sched_end_write(w->sched, task.page.slot_class, task.page.arena_slot);
        return;
    }
    bool is_found = disk_has(w, task.page.key), succeeded = is_found && !entry->is_damaged;
    if (succeeded)
        *in_arena = entry->content;
    else if (is_found)
        entry->is_there = false;
    ++*(succeeded ? &w->tally->reads : &w->tally->damaged);
    w->tally->checkpoints_read += succeeded && task.page.slot_class == LKS_CHECKPOINTS;
    lks_sched_end_read(w->sched, task.page.slot_class, task.page.arena_slot, succeeded);
}

/* ---- All of them ---- */

void dispatch(world *w) {
    lks_sched_advance(w->sched);
    for (const lks_sched_step *step; (step = lks_sched_begin_step(w->sched));)
        send_step(w, step);
    for (uint32_t i = 0; i < w->layout.n_workers; i++) {
        worker *self = &w->workers[i];
        for (lks_sched_copy copy; lks_sched_begin_copy(w->sched, i, &copy);) {
            EXPECT(!self->is_down && self->n_copies < LKS_COPIES_IN_FLIGHT, "worker %u cannot copy", i);
            self->copies[self->n_copies] = copy;
            move_pages(w, i, self->n_copies++, false);
        }
    }
    lks_disk_page asked;
    while (lks_sched_begin_read(w->sched, &asked)) {
        w->arena[asked.slot_class][asked.arena_slot] = (page){{GARBAGE}};
        w->tasks[w->n_tasks++] = (disk_task){.page = asked};
    }
    while (lks_sched_begin_write(w->sched, &asked))
        w->tasks[w->n_tasks++] = (disk_task){asked, true, w->arena[asked.slot_class][asked.arena_slot]};
}

static bool has_only(const world *w, const worker *self, const client *c) {
    for (uint32_t i = 0; i < self->n_steps; i++)
        for (uint32_t j = 0; j < w->steps[self->steps[i]].n_jobs; j++)
            if (w->steps[self->steps[i]].jobs[j].request != c->request)
                return false;
    return self->n_steps > 0;
}

void kill_worker(world *w, uint32_t index, bool is_random) {
    worker *self = &w->workers[index];
    for (client *c = w->clients; c < w->clients + CLIENTS; c++)
        c->n_mishaps += is_random && has_only(w, self, c);
    for (uint32_t i = 0; i < self->n_steps; i++)
        w->steps[self->steps[i]].is_under_way = false;
    *self = (worker){.is_down = true};
    w->tally->deaths++;
    lks_sched_lose_worker(w->sched, index);
    for (client *c = w->clients; c < w->clients + CLIENTS; c++) {
        if (!c->seq || !lks_sched_is_fatal(c->seq))
            continue;
        EXPECT(c->poison != NO_POISON || c->n_mishaps >= LKS_FATAL_DEATHS, "request %u is innocent",
               c->request);
        w->tally->fatal++;
        leave(w, c);
    }
}

void let_devices_act(world *w) {
    uint32_t index = random_below(&w->seed, w->layout.n_workers);
    worker *self = &w->workers[index];
    if (self->is_down && one_in(w, 20)) {
        self->is_down = false;
        lks_sched_regain_worker(w->sched, index);
    }
    if (self->n_run < self->n_steps && !one_in(w, 3))
        run_step(w, index);
    if (self->n_run > 0 && !one_in(w, 3))
        answer(w, index);
    if (self->n_copies > 0 && one_in(w, 3))
        end_copy(w, index);
    if (w->n_tasks > 0 && one_in(w, 3))
        end_disk_task(w, random_below(&w->seed, w->n_tasks));
    if (!one_in(w, 4))
        dispatch(w);
}
