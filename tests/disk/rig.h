/* tests/disk/rig.h: disk tiers on one loop in a scratch folder, used as the engine uses them. Pages are named
 * by a sequence's number and a depth, from which their keys and bytes follow. */
#ifndef LKS_TESTS_DISK_RIG_H
#define LKS_TESTS_DISK_RIG_H

#include <stdatomic.h>

#include "daemon/disk/disk.h"
#include "daemon/disk/format.h"
#include "proto/paths.h"
#include "tests/engine/check.h"

#define PAGE_BYTES 16384
#define PAGE_COST ((uint64_t)PAGE_BYTES + 4096)
#define DISK_TEST(function) cmocka_unit_test_setup_teardown(function, rig_set_up, rig_tear_down)

typedef struct {
    char text[LKS_PATH_BYTES];
} rig_path;

typedef struct {
    uv_loop_t loop;
    lks_disk *disk;
    const char *folder;
    lks_digest model;
    bool is_listed, is_stopped, stops_in_event, succeeded;
    unsigned n_ended;
} rig;

extern atomic_int rig_write_error;   /* not 0: every write fails with it */
extern atomic_bool rig_holds_writes; /* writes wait */
extern atomic_bool rig_is_holding;   /* one has begun to */

/* Each test runs in a new working folder. */
int rig_set_up(void **state);
int rig_tear_down(void **state);

/* Returns once the folder is listed. The folder is "cache", unless it is named. */
void rig_open(rig *self, uint64_t limit_pages);
void rig_open_at(rig *self, const char *folder, uint64_t limit_pages);
void rig_close(rig *self);
void rig_restart(rig *self, uint64_t limit_pages);
void rig_wait_for_ends(rig *self, unsigned n_ended);
/* Runs the loop for a moment, and fails if the test has taken a minute. */
void rig_turn(rig *self);

lks_digest rig_key(uint32_t sequence, uint32_t depth);
void rig_fill(uint8_t *bytes, size_t size, uint32_t sequence, uint32_t depth);
rig_path rig_entry_path(const rig *self, uint32_t sequence, uint32_t depth);

/* These wait for the end. A read that succeeds must give the page's bytes. */
bool rig_write(rig *self, uint32_t sequence, uint32_t depth);
bool rig_read(rig *self, uint32_t sequence, uint32_t depth);
bool rig_has(const rig *self, uint32_t sequence, uint32_t depth);
void rig_note(rig *self, uint32_t sequence, uint32_t n_pages);
/* Notes the prompt, writes what is missing of it and of the reply, and notes both. */
void rig_request(rig *self, uint32_t sequence, uint32_t prompt_pages, uint32_t reply_pages);
/* How many of the first n pages it has. They must be the very first. */
uint32_t rig_head(const rig *self, uint32_t sequence, uint32_t n);

bool rig_exists(const char *path);
void rig_put_file(const char *path, const void *bytes, size_t size);
size_t rig_get_file(const char *path, void *bytes, size_t capacity);
unsigned rig_count_files(const char *folder);
void rig_remove_tree(const char *folder);

#endif
