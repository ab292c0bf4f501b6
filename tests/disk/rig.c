#include "tests/disk/rig.h"

#include <errno.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/log.h"

#define TEST_SECONDS 60

atomic_int rig_write_error;
atomic_bool rig_holds_writes, rig_is_holding;

static char scratch[LKS_PATH_BYTES];
static time_t deadline;
static unsigned n_files;

ssize_t __real_pwrite(int fd, const void *bytes, size_t size, off_t offset);
ssize_t __wrap_pwrite(int fd, const void *bytes, size_t size, off_t offset);

/* The header goes through, so that a file is left half written. */
ssize_t __wrap_pwrite(int fd, const void *bytes, size_t size, off_t offset) {
    while (offset > 0 && rig_holds_writes) {
        rig_is_holding = true;
        usleep(1000);
    }
    if (offset > 0 && rig_write_error) {
        errno = rig_write_error;
        return -1;
    }
    return __real_pwrite(fd, bytes, size, offset);
}

int rig_set_up(void **state) {
    (void)state;
    const char *base = getenv("TMPDIR");
    snprintf(scratch, sizeof scratch, "%s/lks-disk-XXXXXX", base ? base : "/tmp");
    lks_log_setup("test", LKS_LOG_ERROR);
    deadline = time(NULL) + TEST_SECONDS;
    rig_write_error = 0;
    rig_holds_writes = rig_is_holding = false;
    return mkdtemp(scratch) ? chdir(scratch) : -1;
}

int rig_tear_down(void **state) {
    (void)state;
    rig_remove_tree(scratch);
    return chdir("/");
}

/* ---- A disk tier ---- */

static void on_listed(void *context) {
    rig *self = context;
    assert_false(self->is_listed || self->is_stopped);
    self->is_listed = true;
}

static void on_ended(void *context, uint32_t ticket, bool is_write, bool succeeded) {
    rig *self = context;
    assert_false(self->is_stopped);
    assert_int_equal(ticket, is_write);
    self->n_ended++;
    self->succeeded = succeeded;
    if (self->stops_in_event) {
        lks_disk_stop(self->disk);
        self->is_stopped = true;
    }
}

void rig_open_at(rig *self, const char *folder, uint64_t limit_pages) {
    *self = (rig){.folder = folder, .model = {.low = 1, .high = 2}};
    assert_int_equal(uv_loop_init(&self->loop), 0);
    lks_error error;
    lks_disk_events events = {.context = self, .listed = on_listed, .ended = on_ended};
    EXPECT(lks_disk_open(&self->disk, &self->loop, folder, limit_pages * PAGE_COST, events, &error), "%s",
           error.text);
    assert_false(self->is_listed);
    while (!self->is_listed)
        uv_run(&self->loop, UV_RUN_ONCE);
}

void rig_open(rig *self, uint64_t limit_pages) {
    rig_open_at(self, "cache", limit_pages);
}

void rig_close(rig *self) {
    lks_disk_stop(self->disk);
    self->is_stopped = true;
    rig_holds_writes = false;
    uv_run(&self->loop, UV_RUN_DEFAULT);
    lks_disk_free(self->disk);
    assert_int_equal(uv_loop_close(&self->loop), 0);
}

void rig_restart(rig *self, uint64_t limit_pages) {
    rig_close(self);
    rig_open_at(self, self->folder, limit_pages);
}

void rig_turn(rig *self) {
    EXPECT(time(NULL) < deadline, "the test waits for ever");
    usleep(500);
    uv_run(&self->loop, UV_RUN_NOWAIT);
}

void rig_wait_for_ends(rig *self, unsigned n_ended) {
    while (self->n_ended < n_ended)
        uv_run(&self->loop, UV_RUN_ONCE);
}

/* ---- Pages ---- */

lks_digest rig_key(uint32_t sequence, uint32_t depth) {
    uint64_t number = (uint64_t)sequence << 32 | depth;
    return (lks_digest){.low = number, .high = lks_mix64(number)};
}

void rig_fill(uint8_t *bytes, size_t size, uint32_t sequence, uint32_t depth) {
    uint64_t state = rig_key(sequence, depth).high;
    for (size_t i = 0; i < size; i++)
        bytes[i] = (uint8_t)random_below(&state, 256);
}

rig_path rig_entry_path(const rig *self, uint32_t sequence, uint32_t depth) {
    lks_disk_entry entry = {.model = self->model, .key = rig_key(sequence, depth), .depth = depth};
    char name[LKS_DISK_NAME_BYTES];
    lks_disk_make_name(name, &entry);
    rig_path path;
    snprintf(path.text, sizeof path.text, "%s/" LKS_DISK_ROOT "/%02x/%s", self->folder,
             lks_disk_shard(entry.key), name);
    return path;
}

bool rig_write(rig *self, uint32_t sequence, uint32_t depth) {
    uint8_t page[PAGE_BYTES];
    rig_fill(page, sizeof page, sequence, depth);
    unsigned before = self->n_ended;
    if (!lks_disk_write(self->disk, self->model, rig_key(sequence, depth), depth, page, sizeof page, true))
        return false;
    assert_int_equal(self->n_ended, before);
    rig_wait_for_ends(self, before + 1);
    return self->succeeded;
}

bool rig_read(rig *self, uint32_t sequence, uint32_t depth) {
    uint8_t page[PAGE_BYTES], expected[PAGE_BYTES];
    if (!lks_disk_read(self->disk, self->model, rig_key(sequence, depth), page, sizeof page, false))
        return false;
    rig_wait_for_ends(self, self->n_ended + 1);
    rig_fill(expected, sizeof expected, sequence, depth);
    if (self->succeeded)
        assert_memory_equal(page, expected, sizeof page);
    return self->succeeded;
}

bool rig_has(const rig *self, uint32_t sequence, uint32_t depth) {
    return lks_disk_has(self->disk, self->model, rig_key(sequence, depth));
}

/* No two sequences share a page, so each counts by its whole length. */
void rig_note(rig *self, uint32_t sequence, uint32_t n_pages) {
    lks_digest keys[256] = {{0}};
    EXPECT(n_pages <= LKS_COUNT(keys), "too long a sequence");
    for (uint32_t depth = 0; depth < n_pages; depth++)
        keys[depth] = rig_key(sequence, depth);
    lks_disk_note_use(self->disk, self->model, keys, n_pages, 0);
}

void rig_request(rig *self, uint32_t sequence, uint32_t prompt_pages, uint32_t reply_pages) {
    rig_note(self, sequence, prompt_pages);
    for (uint32_t depth = 0; depth < prompt_pages + reply_pages; depth++)
        if (!rig_has(self, sequence, depth))
            rig_write(self, sequence, depth);
    rig_note(self, sequence, prompt_pages + reply_pages);
}

uint32_t rig_head(const rig *self, uint32_t sequence, uint32_t n) {
    uint32_t head = 0;
    while (head < n && rig_has(self, sequence, head))
        head++;
    for (uint32_t depth = head; depth < n; depth++)
        EXPECT(!rig_has(self, sequence, depth), "sequence %u has page %u, but not %u", sequence, depth, head);
    return head;
}

/* ---- Files ---- */

bool rig_exists(const char *path) {
    struct stat info;
    return lstat(path, &info) == 0;
}

void rig_put_file(const char *path, const void *bytes, size_t size) {
    FILE *file = fopen(path, "wb");
    EXPECT(file, "cannot create %s", path);
    assert_int_equal(fwrite(bytes, 1, size, file), size);
    assert_int_equal(fclose(file), 0);
}

size_t rig_get_file(const char *path, void *bytes, size_t capacity) {
    FILE *file = fopen(path, "rb");
    EXPECT(file, "cannot open %s", path);
    size_t size = fread(bytes, 1, capacity, file);
    fclose(file);
    return size;
}

static int count_file(const char *path, const struct stat *info, int type, struct FTW *place) {
    (void)path, (void)info, (void)place;
    n_files += type == FTW_F;
    return 0;
}

unsigned rig_count_files(const char *folder) {
    n_files = 0;
    nftw(folder, count_file, 8, FTW_PHYS);
    return n_files;
}

static int remove_file(const char *path, const struct stat *info, int type, struct FTW *place) {
    (void)info, (void)type, (void)place;
    return remove(path);
}

void rig_remove_tree(const char *folder) {
    assert_int_equal(nftw(folder, remove_file, 8, FTW_DEPTH | FTW_PHYS), 0);
}
