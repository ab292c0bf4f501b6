#include "client/cli/seeded_ids.h"

json_t *lks_seeded_ids(uint64_t *state, uint32_t count, uint32_t vocabulary) {
    json_t *ids = json_array();
    for (uint32_t i = 0; ids && i < count; i++) {
        /* Knuth's MMIX generator, of which only the high bits are good. */
        *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
        if (json_array_append_new(ids, json_integer((json_int_t)((*state >> 32) * vocabulary >> 32))) != 0) {
            json_decref(ids);
            return NULL;
        }
    }
    return ids;
}
