/* daemon/text/grammar/automaton.h: a grammar as a table of states and bytes, filled in as they are met.
 * A state is all the ways in which the bytes so far can go on, each a stack of unfinished rules. */
#ifndef LKS_DAEMON_TEXT_GRAMMAR_AUTOMATON_H
#define LKS_DAEMON_TEXT_GRAMMAR_AUTOMATON_H

#include "daemon/text/grammar/grammar.h"

typedef uint16_t lks_state;
enum { LKS_UNKNOWN_STATE, LKS_DEAD_STATE };

typedef struct {
    uint32_t first_way, n_ways;
    bool is_complete; /* the text may end here */
    bool is_plain;    /* it takes every plain token */
    lks_state next[256];
} lks_state_row;

/* Finds numbers by their hashes. */
typedef struct {
    struct lks_index_cell *cells;
    size_t size, count;
} lks_hash_index;

typedef struct {
    const lks_grammar *grammar;
    lks_buffer frames, rows, ways;
    lks_hash_index frame_index, state_index;
    lks_buffer agenda, found; /* of the state that is being worked out */
    uint32_t round;
    size_t work;     /* in steps through known states, since the owner last zeroed it */
    lks_error error; /* while it is set, every new state is the dead one */
} lks_automaton;

static inline lks_state_row *lks_row_of(const lks_automaton *automaton, lks_state state) {
    return (lks_state_row *)(void *)automaton->rows.data + state;
}

/* Returns the first state. After a failure, the automaton is only to be freed. */
lks_state lks_automaton_open(lks_automaton *automaton, const lks_grammar *grammar);
lks_state lks_automaton_learn(lks_automaton *automaton, lks_state from, uint8_t byte);

static inline lks_state lks_automaton_step(lks_automaton *automaton, lks_state from, uint8_t byte) {
    lks_state known = lks_row_of(automaton, from)->next[byte];
    return known != LKS_UNKNOWN_STATE ? known : lks_automaton_learn(automaton, from, byte);
}

void lks_automaton_give_up(lks_automaton *automaton);
/* If it has grown large, forgets every state but this one, which gets a new number, and returns true. */
bool lks_automaton_trim(lks_automaton *automaton, lks_state *kept);
void lks_automaton_free(lks_automaton *automaton);

#endif
