#include "daemon/layout/arithmetic.h"

#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

#include "daemon/layout/split.h"

typedef struct {
    char text[96];
} arithmetic_text;

/* Equal texts mean equal bits. They are hashed into the names of pages on disk. */
static arithmetic_text describe(const lks_device_message *device) {
    bool is_portable = strcmp(device->math, "portable") == 0;
    arithmetic_text arithmetic;
    snprintf(arithmetic.text, sizeof arithmetic.text, "%s math%s%s, version %u", device->math,
             is_portable ? "" : " on ", is_portable ? "" : device->architecture, device->kernel_version);
    return arithmetic;
}

bool lks_same_arithmetic(const lks_device_message *a, const lks_device_message *b) {
    return strcmp(describe(a).text, describe(b).text) == 0;
}

/* Adds to the error the flags that give the split's workers the layers that they would have got. */
static bool suggest_ranges(const lks_demand *demand, const lks_layout *layout, lks_worker_set split,
                           lks_error *err) {
    for (uint32_t i = 0; err && i < layout->n_workers; i++) {
        lks_worker_option flag = demand->workers->items[i];
        flag.layers = LKS_LAYERS_GIVEN;
        flag.first_layer = layout->workers[i].first_layer;
        flag.last_layer = flag.first_layer + layout->workers[i].n_layers - 1;
        if (split >> i & 1)
            lks_error_set(err, err->code, "%s --worker %s", err->text, lks_worker_as_text(&flag).text);
    }
    return false;
}

static bool check_pair(const lks_demand *demand, const lks_layout *layout, uint32_t a, uint32_t b,
                       lks_error *err) {
    const lks_layout_worker *one = &layout->workers[a], *other = &layout->workers[b];
    lks_worker_set split = lks_split_of(demand->workers, a);
    bool share_layers = one->segments & other->segments & ~lks_drafter_segment(layout);
    if (!(share_layers || split >> b & 1) || lks_same_arithmetic(demand->devices[a], demand->devices[b]))
        return true;
    lks_error unlike;
    lks_error_set(&unlike, LKS_EINVAL, "%s has %s, and %s has %s", lks_name_worker(demand->workers, a).text,
                  describe(demand->devices[a]).text, lks_name_worker(demand->workers, b).text,
                  describe(demand->devices[b]).text);
    if (share_layers)
        return lks_fail(err, LKS_EINVAL, "%s, so they cannot both hold layer %u: its bits would differ",
                        unlike.text,
                        one->first_layer > other->first_layer ? one->first_layer : other->first_layer);
    lks_error_set(err, LKS_EINVAL, "%s, so with layers=auto free memory would decide the bits; use",
                  unlike.text);
    return suggest_ranges(demand, layout, split, err);
}

bool lks_arithmetic_check(const lks_demand *demand, const lks_layout *layout, lks_error *err) {
    for (uint32_t a = 0; a < layout->n_workers; a++)
        for (uint32_t b = a + 1; b < layout->n_workers; b++)
            if (!check_pair(demand, layout, a, b, err))
                return false;
    return true;
}

static lks_digest extend(lks_digest name, const char *fact) {
    char line[160];
    snprintf(line, sizeof line, "%016" PRIx64 "%016" PRIx64 "%s", name.high, name.low, fact);
    XXH128_hash_t hash = XXH3_128bits(line, strlen(line));
    return (lks_digest){hash.low64, hash.high64};
}

lks_digest lks_arithmetic_identity(const lks_demand *demand, const lks_layout *layout, lks_digest content) {
    char settings[64];
    snprintf(settings, sizeof settings, "quant %s, f16 pages of %d rows",
             demand->options->quant ? demand->options->quant : "none", LKS_PAGE_ROWS);
    lks_digest name = extend(content, settings);
    if (demand->models[0]->rounds_kv)
        name = extend(name, "rounded to FP8 and FP4");
    const lks_lane *lane = &layout->lanes[0];
    for (const uint32_t *stage = lane->stages; stage < lane->stages + lane->n_stages; stage++)
        for (uint32_t i = 0; i < layout->workers[*stage].n_layers; i++)
            name = extend(name, describe(demand->devices[*stage]).text);
    return name;
}
