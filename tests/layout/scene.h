/* tests/layout/scene.h: made-up devices and a made-up model to lay out.
 * The model has 32,768 positions and 8 layers, each with 448 MiB of weights and 1 MiB of a page. The
 * embedding and the head are one table of 256 MiB, and scratch is 256 MiB: 4 GiB in all, and as much for a
 * sequence. A drafter has 768 MiB of weights and 2 MiB of a page, and borrows the table. */
#ifndef LKS_TESTS_LAYOUT_SCENE_H
#define LKS_TESTS_LAYOUT_SCENE_H

#include "tests/engine/check.h"

#include "daemon/layout/arrange.h"

#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)
#define SCENE_LAYERS 8

typedef struct {
    char words[256];
    lks_options options;
    lks_layer_size layers[SCENE_LAYERS];
    lks_device_message devices[LKS_MAX_WORKERS];
    lks_model_message models[LKS_MAX_WORKERS];
    lks_demand demand;
    lks_layout layout;
    lks_error error;
} scene;

typedef struct {
    uint64_t limit, available, card; /* GiB */
} machine;

/* `line` holds the daemon's flags, split by spaces; a word without dashes is a --worker. The host and each
 * card have 80 GiB. The CPU has portable math, cuda:0 to cuda:7 tensor math on sm_90, and later cards on
 * sm_80. hip:N has portable math and unified memory, of which it reaches what a card has, or all. */
void set_scene(scene *self, const char *line);
void set_memory(scene *self, machine gib);
bool arrange(scene *self);
/* "pv:0,1 p:2": each lane's roles and stages. */
void expect_lanes(const scene *self, const char *flags, const char *want);

#endif
