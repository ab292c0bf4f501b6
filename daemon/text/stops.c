/* One Knuth-Morris-Pratt search for each stop. */
#include "daemon/text/stops.h"

#include <stdlib.h>
#include <string.h>

static uint32_t extend_match(const lks_stop *stop, uint32_t matched, char byte) {
    while (matched > 0 && stop->text[matched] != byte)
        matched = stop->fallback[matched - 1];
    return matched + (stop->text[matched] == byte);
}

bool lks_stops_add(lks_stops *stops, const char *text, uint32_t size) {
    if (size == 0)
        return true;
    lks_stop *items = realloc(stops->items, (stops->count + 1) * sizeof *items);
    if (!items)
        return false;
    stops->items = items;
    lks_stop stop = {.text = malloc(size), .size = size, .fallback = calloc(size, sizeof(uint32_t))};
    if (!stop.text || !stop.fallback) {
        free(stop.text);
        free(stop.fallback);
        return false;
    }
    memcpy(stop.text, text, size);
    for (uint32_t i = 1; i < size; i++)
        stop.fallback[i] = extend_match(&stop, stop.fallback[i - 1], text[i]);
    items[stops->count++] = stop;
    return true;
}

void lks_stops_free(lks_stops *stops) {
    for (size_t i = 0; i < stops->count; i++) {
        free(stops->items[i].text);
        free(stops->items[i].fallback);
    }
    free(stops->items);
    *stops = (lks_stops){0};
}

const lks_stop *lks_stops_advance(const lks_stops *stops, uint32_t *matched, char byte) {
    const lks_stop *completed = NULL;
    for (size_t i = 0; i < stops->count; i++) {
        const lks_stop *stop = &stops->items[i];
        matched[i] = extend_match(stop, matched[i], byte);
        if (matched[i] == stop->size && (!completed || stop->size > completed->size))
            completed = stop;
    }
    return completed;
}

size_t lks_stops_undecided(const lks_stops *stops, const uint32_t *matched) {
    uint32_t longest = 0;
    for (size_t i = 0; i < stops->count; i++)
        if (matched[i] > longest)
            longest = matched[i];
    return longest;
}
