/* daemon/text/stops.h: finds stop strings in a text that arrives in pieces, in time linear in the text. */
#ifndef LKS_DAEMON_TEXT_STOPS_H
#define LKS_DAEMON_TEXT_STOPS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    char *text;
    uint32_t size;
    uint32_t *fallback; /* [i]: the longest prefix of text, short of i + 1 bytes, that ends at byte i */
} lks_stop;

/* A zeroed set is empty. Any number of texts may be searched with one set. */
typedef struct {
    lks_stop *items;
    size_t count;
} lks_stops;

/* Copies the text; an empty one is left out. Returns false if memory ran out. */
bool lks_stops_add(lks_stops *stops, const char *text, uint32_t size);
void lks_stops_free(lks_stops *stops);

/* Moves a search on by one byte. matched[i], zero at the start, is how much of stop i the text ends with.
 * Returns the stop that this byte completes (the longest, if several), and the search is then over. */
const lks_stop *lks_stops_advance(const lks_stops *stops, uint32_t *matched, char byte);
/* How many of the text's last bytes could still begin a stop. */
size_t lks_stops_undecided(const lks_stops *stops, const uint32_t *matched);

#endif
