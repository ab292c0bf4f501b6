#include "daemon/text/grammar/automaton.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "daemon/text/grammar/lexicon.h"

#define MOST_STATES UINT16_MAX
#define MOST_FRAMES_A_STATE 100000
#define FRAME_WORK 8 /* in steps through known states */
#define STATE_WORK 64
#define TRIMMED_BYTES (2u << 20)
#define BOTTOM 0 /* the frame below all others: to reach it completes the text */

/* A rule that is still to be matched, on top of what follows it. Equal stacks are one frame. */
typedef struct {
    lks_rule rule;
    uint32_t n_repeats, below;
    uint32_t round; /* in which it was last met */
    /* Of a repeat that has reached its least: the fewest repeats with which it has been met, and when. */
    uint32_t fewest, fewest_round;
} frame;

struct lks_index_cell {
    uint32_t hash, number; /* 0 is free */
};

#define FRAMES(automaton) ((frame *)(void *)(automaton)->frames.data)
#define NUMBERS(buffer) ((uint32_t *)(void *)(buffer).data)
#define N_NUMBERS(buffer) ((buffer).size / sizeof(uint32_t))

static bool has_memory(lks_automaton *automaton, bool has_it) {
    return has_it || lks_fail(&automaton->error, LKS_ENOMEM, "out of memory for following the schema");
}

/* ---- Frames and states, each kept once ---- */

static bool make_room(lks_hash_index *index) {
    if (2 * index->count < index->size)
        return true;
    size_t size = index->size ? 2 * index->size : 256;
    struct lks_index_cell *cells = calloc(size, sizeof *cells);
    if (!cells)
        return false;
    for (size_t i = 0; i < index->size; i++) {
        size_t at = index->cells[i].hash % size;
        while (index->cells[i].number && cells[at].number)
            at = (at + 1) % size;
        if (index->cells[i].number)
            cells[at] = index->cells[i];
    }
    free(index->cells);
    index->cells = cells, index->size = size;
    return true;
}

static uint32_t find_frame(lks_automaton *automaton, lks_rule rule, uint32_t n_repeats, uint32_t below) {
    const frame wanted = {.rule = rule, .n_repeats = n_repeats, .below = below};
    lks_hash_index *index = &automaton->frame_index;
    if (!has_memory(automaton, make_room(index)))
        return BOTTOM;
    uint32_t hash = (uint32_t)XXH3_64bits(&wanted, sizeof wanted);
    size_t at = hash % index->size;
    for (; index->cells[at].number; at = (at + 1) % index->size)
        if (memcmp(&FRAMES(automaton)[index->cells[at].number], &wanted, offsetof(frame, round)) == 0)
            return index->cells[at].number;
    uint32_t number = (uint32_t)(automaton->frames.size / sizeof wanted);
    if (!has_memory(automaton, lks_buffer_append(&automaton->frames, &wanted, sizeof wanted)))
        return BOTTOM;
    index->cells[at] = (struct lks_index_cell){hash, number};
    index->count++;
    return number;
}

static int ascending(const void *a, const void *b) {
    return (*(const uint32_t *)a > *(const uint32_t *)b) - (*(const uint32_t *)a < *(const uint32_t *)b);
}

/* Of the ways that have been found. */
static lks_state find_state(lks_automaton *automaton, bool is_plain) {
    const lks_buffer *found = &automaton->found;
    lks_hash_index *index = &automaton->state_index;
    if (found->size == 0 || automaton->error.code || !has_memory(automaton, make_room(index)))
        return LKS_DEAD_STATE;
    qsort(found->data, N_NUMBERS(*found), sizeof(uint32_t), ascending);
    uint32_t hash = (uint32_t)XXH3_64bits(found->data, found->size);
    size_t at = hash % index->size;
    for (; index->cells[at].number; at = (at + 1) % index->size) {
        const lks_state_row *row = lks_row_of(automaton, (lks_state)index->cells[at].number);
        if (row->n_ways == N_NUMBERS(*found) &&
            memcmp(NUMBERS(automaton->ways) + row->first_way, found->data, found->size) == 0)
            return (lks_state)index->cells[at].number;
    }
    lks_state_row row = {(uint32_t)N_NUMBERS(automaton->ways),
                         (uint32_t)N_NUMBERS(*found),
                         NUMBERS(*found)[0] == BOTTOM,
                         is_plain,
                         {0}};
    uint32_t number = (uint32_t)(automaton->rows.size / sizeof row);
    if (!has_memory(automaton, lks_buffer_append(&automaton->ways, found->data, found->size) &&
                                   lks_buffer_append(&automaton->rows, &row, sizeof row)))
        return LKS_DEAD_STATE;
    index->cells[at] = (struct lks_index_cell){hash, number};
    index->count++;
    automaton->work += STATE_WORK;
    return (lks_state)number;
}

/* ---- Working out a state ---- */

static void meet(lks_automaton *automaton, uint32_t number) {
    if (FRAMES(automaton)[number].round == automaton->round)
        return;
    FRAMES(automaton)[number].round = automaton->round;
    has_memory(automaton, lks_buffer_append(&automaton->agenda, &number, sizeof number));
}

static void enter(lks_automaton *automaton, lks_rule rule, uint32_t below) {
    if (lks_node_of(automaton->grammar, rule)->is_live)
        meet(automaton, find_frame(automaton, rule, 0, below));
}

/* Past the least, fewer repeats allow all that more do. Without this, (a+){1,100} would keep every count. */
static bool is_outdone(lks_automaton *automaton, frame top, const lks_node *node) {
    if (node->most == LKS_UNBOUNDED || node->most <= 1 || top.n_repeats < node->least)
        return false;
    uint32_t number = find_frame(automaton, top.rule, node->least, top.below);
    frame *record = &FRAMES(automaton)[number];
    if (record->fewest_round == automaton->round && record->fewest < top.n_repeats)
        return true;
    record->fewest_round = automaton->round, record->fewest = top.n_repeats;
    return false;
}

/* Returns whether the frame takes every plain token. */
static bool unfold(lks_automaton *automaton, uint32_t number) {
    const frame top = FRAMES(automaton)[number];
    const lks_node *node = lks_node_of(automaton->grammar, top.rule);
    if (number == BOTTOM || node->kind == LKS_NODE_BYTES) {
        has_memory(automaton, lks_buffer_append(&automaton->found, &number, sizeof number));
    } else if (node->kind == LKS_NODE_BOTH) {
        enter(automaton, node->first, find_frame(automaton, node->second, 0, top.below));
    } else if (node->kind == LKS_NODE_EITHER) {
        enter(automaton, node->first, top.below);
        enter(automaton, node->second, top.below);
    } else if (!is_outdone(automaton, top, node)) {
        /* Without a limit, counts past the least are alike. */
        uint32_t next_count = top.n_repeats + (node->most != LKS_UNBOUNDED || top.n_repeats < node->least);
        if (top.n_repeats >= node->least)
            meet(automaton, top.below);
        if (top.n_repeats < node->most)
            enter(automaton, node->first, find_frame(automaton, top.rule, next_count, top.below));
    }
    return node->is_plain && node->most - top.n_repeats >= LKS_MOST_PLAIN_CHARACTERS;
}

void lks_automaton_give_up(lks_automaton *automaton) {
    lks_error_set(&automaton->error, LKS_EUNSUPPORTED,
                  "the schema cannot be enforced: its anyOf or pattern can be read in too many ways");
}

static void begin_round(lks_automaton *automaton) {
    automaton->round++;
    lks_buffer_truncate(&automaton->agenda, 0);
    lks_buffer_truncate(&automaton->found, 0);
}

static lks_state end_round(lks_automaton *automaton) {
    bool is_plain = false;
    for (size_t i = 0; i < N_NUMBERS(automaton->agenda) && !automaton->error.code; i++) {
        is_plain |= unfold(automaton, NUMBERS(automaton->agenda)[i]);
        automaton->work += FRAME_WORK;
        if (i > MOST_FRAMES_A_STATE || automaton->rows.size >= MOST_STATES * sizeof(lks_state_row))
            lks_automaton_give_up(automaton);
    }
    return find_state(automaton, is_plain);
}

lks_state lks_automaton_learn(lks_automaton *automaton, lks_state from, uint8_t byte) {
    const lks_state_row *row = lks_row_of(automaton, from);
    if (automaton->error.code)
        return LKS_DEAD_STATE;
    begin_round(automaton);
    automaton->work += row->n_ways;
    for (uint32_t i = row->is_complete; i < row->n_ways; i++) {
        const frame way = FRAMES(automaton)[NUMBERS(automaton->ways)[row->first_way + i]];
        const lks_node *node = lks_node_of(automaton->grammar, way.rule);
        if (node->least <= byte && byte <= node->most)
            meet(automaton, way.below);
    }
    lks_state next = end_round(automaton);
    if (!automaton->error.code)
        lks_row_of(automaton, from)->next[byte] = next;
    return next;
}

/* ---- Life ---- */

static bool start_empty(lks_automaton *automaton, const lks_grammar *grammar) {
    static const lks_state_row fixed[LKS_DEAD_STATE + 1];
    *automaton = (lks_automaton){.grammar = grammar, .round = 1};
    return has_memory(automaton, lks_buffer_append(&automaton->frames, &(frame){0}, sizeof(frame)) &&
                                     lks_buffer_append(&automaton->rows, fixed, sizeof fixed));
}

lks_state lks_automaton_open(lks_automaton *automaton, const lks_grammar *grammar) {
    if (!start_empty(automaton, grammar))
        return LKS_DEAD_STATE;
    enter(automaton, grammar->root, BOTTOM);
    return end_round(automaton);
}

/* A frame's number is above that of the frame below it. The old rounds mark what is kept, and then hold the
 * new numbers. */
static lks_state copy_state(lks_automaton *to, lks_automaton *from, lks_state state) {
    const lks_state_row *row = lks_row_of(from, state);
    const uint32_t *ways = NUMBERS(from->ways) + row->first_way, mark = ++from->round;
    frame *frames = FRAMES(from);
    for (uint32_t i = 0; i < row->n_ways; i++)
        for (uint32_t at = ways[i]; frames[at].round != mark; at = frames[at].below)
            frames[at].round = mark;
    frames[BOTTOM].round = BOTTOM;
    for (frame *each = frames + 1; each < frames + from->frames.size / sizeof(frame); each++)
        if (each->round == mark)
            each->round = find_frame(to, each->rule, each->n_repeats, frames[each->below].round);
    for (uint32_t i = 0; i < row->n_ways; i++)
        has_memory(to, lks_buffer_append(&to->found, &frames[ways[i]].round, sizeof(uint32_t)));
    return find_state(to, row->is_plain);
}

bool lks_automaton_trim(lks_automaton *automaton, lks_state *kept) {
    if (automaton->error.code ||
        automaton->frames.size + automaton->rows.size + automaton->ways.size < TRIMMED_BYTES)
        return false;
    lks_automaton old = *automaton;
    *kept = start_empty(automaton, old.grammar) ? copy_state(automaton, &old, *kept) : LKS_DEAD_STATE;
    lks_automaton_free(&old);
    return true;
}

void lks_automaton_free(lks_automaton *automaton) {
    lks_buffer *buffers[] = {&automaton->frames, &automaton->rows, &automaton->ways, &automaton->agenda,
                             &automaton->found};
    for (size_t i = 0; i < LKS_COUNT(buffers); i++)
        lks_buffer_free(buffers[i]);
    free(automaton->frame_index.cells);
    free(automaton->state_index.cells);
    *automaton = (lks_automaton){0};
}
