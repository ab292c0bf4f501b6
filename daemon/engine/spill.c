/* Carries out the scheduler's reads and writes, between the arena and the disk tier. */
#include "daemon/engine/internal.h"
#include "daemon/kv/key.h"

static void on_listed(void *context) {
    lks_engine *engine = context;
    engine->is_listed = true;
    lks_engine_start_if_ready(engine);
}

static uint32_t ticket_of(lks_disk_page page) {
    return page.arena_slot * LKS_SLOT_CLASSES + page.slot_class;
}

static void on_ended(void *context, uint32_t ticket, bool is_write, bool succeeded) {
    lks_engine *engine = context;
    if (is_write)
        lks_sched_end_write(engine->sched, ticket % LKS_SLOT_CLASSES, ticket / LKS_SLOT_CLASSES);
    else
        lks_sched_end_read(engine->sched, ticket % LKS_SLOT_CLASSES, ticket / LKS_SLOT_CLASSES, succeeded);
    lks_engine_note_flushed(engine);
}

bool lks_spill_open(lks_engine *engine, uv_loop_t *loop, lks_error *err) {
    const lks_options *options = engine->options;
    lks_disk_events events = {engine, on_listed, on_ended};
    return !options->kv_dir ||
           lks_disk_open(&engine->disk, loop, options->kv_dir, options->kv_dir_size, events, err);
}

static bool is_usable(const lks_engine *engine) {
    return engine->is_listed && engine->is_identified;
}

static bool has(void *context, lks_digest key) {
    const lks_engine *engine = context;
    return is_usable(engine) && lks_disk_has(engine->disk, engine->identity, key);
}

bool lks_spill_attach(lks_engine *engine, lks_disk_index *index, lks_error *err) {
    *index = (lks_disk_index){engine, engine->disk ? has : NULL};
    return !engine->disk || lks_arena_map(&engine->arena, lks_supervisor_arena(engine->supervisor),
                                          engine->layout->arena_bytes, err);
}

void lks_spill_identify(void *context, lks_digest identity) {
    lks_engine *engine = context;
    engine->identity = identity;
    engine->is_identified = true;
    lks_engine_note_flushed(engine);
}

static size_t size_of(const lks_engine *engine, lks_disk_page page) {
    return page.slot_class == LKS_PAGES ? engine->layout->page_bytes : engine->layout->checkpoint_bytes;
}

static char *bytes_of(const lks_engine *engine, lks_disk_page page) {
    uint64_t first = page.slot_class == LKS_PAGES ? 0 : engine->layout->checkpoints_offset;
    return engine->arena.base + first + page.arena_slot * size_of(engine, page);
}

/* Until the weights are hashed, pages wait in the arena for their turn. */
void lks_spill_run(lks_engine *engine) {
    lks_disk_page page;
    while (is_usable(engine) && lks_sched_begin_read(engine->sched, &page))
        if (!lks_disk_read(engine->disk, engine->identity, page.key, bytes_of(engine, page),
                           size_of(engine, page), ticket_of(page)))
            on_ended(engine, ticket_of(page), false, false);
    while (is_usable(engine) && lks_sched_begin_write(engine->sched, &page)) {
        if (page.slot_class == LKS_CHECKPOINTS)
            lks_disk_share_use(engine->disk, engine->identity, lks_key_of_last_page(page.key), page.key,
                               true);
        if (!lks_disk_write(engine->disk, engine->identity, page.key, page.depth, bytes_of(engine, page),
                            size_of(engine, page), ticket_of(page)))
            lks_sched_end_write(engine->sched, page.slot_class, page.arena_slot);
    }
}

void lks_spill_note_use(lks_engine *engine, lks_seq *seq) {
    uint32_t n_pages = seq->n_known / LKS_PAGE_ROWS;
    if (!is_usable(engine) || seq->settings.is_private)
        return;
    if (!seq->is_noted)
        seq->n_noted = (uint32_t)lks_disk_count_known(engine->disk, engine->identity, seq->keys, n_pages);
    seq->is_noted = true;
    lks_disk_note_use(engine->disk, engine->identity, seq->keys, n_pages, seq->n_noted);
    uint32_t stride = LKS_CHECKPOINT_ROWS / LKS_PAGE_ROWS;
    for (uint32_t page = stride - 1; lks_has_rings(engine->layout) && page < n_pages; page += stride)
        lks_disk_share_use(engine->disk, engine->identity, seq->keys[page],
                           lks_key_of_checkpoint(seq->keys[page]), false);
}
