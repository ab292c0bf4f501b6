#include "daemon/layout/arithmetic.h"

#include <inttypes.h>
#include <string.h>
#include <sys/param.h>
#include <xxhash.h>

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

/* A worker of an automatic split may get any layer. */
static bool are_tied(const lks_worker_option *a, const lks_worker_option *b) {
    if (!lks_holds_layers(a) || !lks_holds_layers(b))
        return false;
    return a->layers != LKS_LAYERS_GIVEN || b->layers != LKS_LAYERS_GIVEN ||
           (a->first_layer <= b->last_layer && b->first_layer <= a->last_layer);
}

static bool are_unlike(const lks_demand *demand, uint32_t a, uint32_t b) {
    const lks_device_message *one = demand->devices[a], *other = demand->devices[b];
    return strcmp(demand->workers->items[a].backend, demand->workers->items[b].backend) != 0 ||
           (one->math[0] && other->math[0] && !lks_same_arithmetic(one, other));
}

static arithmetic_text name_tie(const lks_worker_list *workers, uint32_t a, uint32_t b) {
    const lks_worker_option *one = &workers->items[a], *other = &workers->items[b];
    arithmetic_text tie = {"layers=auto may give them the same layer"};
    if (one->layers != LKS_LAYERS_AUTO && other->layers != LKS_LAYERS_AUTO)
        snprintf(tie.text, sizeof tie.text, "both hold layer %u", MAX(one->first_layer, other->first_layer));
    return tie;
}

static bool refuse_tensor(const lks_demand *demand, uint32_t a, uint32_t b, lks_error *err) {
    const char *one = demand->devices[a]->architecture, *other = demand->devices[b]->architecture;
    char architectures[64] = "";
    if (one[0] && other[0])
        snprintf(architectures, sizeof architectures, " (%s and %s)", one, other);
    return lks_fail(err, LKS_EINVAL,
                    "--math tensor cannot serve %s and %s: they are unlike devices%s, and %s; use --math "
                    "portable, which is the default there",
                    lks_name_worker(demand->workers, a).text, lks_name_worker(demand->workers, b).text,
                    architectures, name_tie(demand->workers, a, b).text);
}

bool lks_choose_portable(const lks_demand *demand, lks_worker_set *portable, lks_error *err) {
    const lks_worker_list *workers = demand->workers;
    const char *math = demand->options->math;
    lks_worker_set ties[LKS_MAX_WORKERS] = {0};
    *portable = 0;
    for (uint32_t a = 0; a < workers->count; a++) {
        for (uint32_t b = 0; b < workers->count; b++) {
            if (!are_tied(&workers->items[a], &workers->items[b]))
                continue;
            ties[a] |= 1u << b;
            if (!are_unlike(demand, a, b))
                continue;
            if (math && strcmp(math, "portable") != 0)
                return refuse_tensor(demand, a, b, err);
            *portable |= 1u << a;
        }
    }
    for (uint32_t round = 0; round < workers->count; round++)
        for (uint32_t i = 0; i < workers->count; i++)
            *portable |= *portable >> i & 1 ? ties[i] : 0;
    return true;
}

bool lks_arithmetic_check(const lks_demand *demand, lks_error *err) {
    const lks_worker_list *workers = demand->workers;
    for (uint32_t a = 0; a < workers->count; a++)
        for (uint32_t b = a + 1; b < workers->count; b++)
            if (are_tied(&workers->items[a], &workers->items[b]) &&
                !lks_same_arithmetic(demand->devices[a], demand->devices[b]))
                return lks_fail(err, LKS_EINVAL, "%s has %s, and %s has %s, but %s: its bits would differ",
                                lks_name_worker(workers, a).text, describe(demand->devices[a]).text,
                                lks_name_worker(workers, b).text, describe(demand->devices[b]).text,
                                name_tie(workers, a, b).text);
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
