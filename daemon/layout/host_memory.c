#include "daemon/layout/host_memory.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define UNKNOWN UINT64_MAX

typedef struct {
    const char *marker, *mount, *limit_file, *anonymous_key, *shared_key;
} cgroup_version;

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path ? fopen(path, "re") : NULL;
}

/* The number after `key` at the start of a line. "max" reads as UNKNOWN. */
static uint64_t read_number(const char *folder, const char *name, const char *key) {
    FILE *file = open_in(folder, name);
    uint64_t number = UNKNOWN;
    char line[256], *end;
    size_t length = strlen(key);
    while (file && number == UNKNOWN && fgets(line, sizeof line, file)) {
        if (strncmp(line, key, length) == 0) {
            uint64_t value = strtoull(line + length, &end, 10);
            number = end == line + length ? UNKNOWN : value;
        }
    }
    if (file)
        fclose(file);
    return number;
}

static void tighten(lks_host_memory *memory, uint64_t limit, uint64_t available) {
    memory->limit = limit < memory->limit ? limit : memory->limit;
    memory->available = available < memory->available ? available : memory->available;
}

/* Shared memory, such as a tmpfs or another daemon's arena, is listed as page cache but cannot be dropped. */
static uint64_t read_used(const char *folder, const cgroup_version *version) {
    uint64_t anonymous = read_number(folder, "memory.stat", version->anonymous_key);
    uint64_t shared = read_number(folder, "memory.stat", version->shared_key);
    return (anonymous == UNKNOWN ? 0 : anonymous) + (shared == UNKNOWN ? 0 : shared);
}

/* Any ancestor may hold the limit, and a container sees its own group at the mount point. */
static void walk_up(lks_host_memory *memory, const char *root, const cgroup_version *version, char *group) {
    for (char *cut = group + strcspn(group, "\n"); cut; cut = strrchr(group, '/')) {
        char folder[PATH_MAX];
        *cut = '\0';
        snprintf(folder, sizeof folder, "%s%s%s", root, version->mount, group);
        uint64_t limit = read_number(folder, version->limit_file, "");
        /* Past memory.high a group is slowed and not killed, so it bounds only the defaults. */
        uint64_t high = read_number(folder, "memory.high", ""), ceiling = high < limit ? high : limit;
        uint64_t used = read_used(folder, version);
        if (ceiling != UNKNOWN)
            tighten(memory, limit, used < ceiling ? ceiling - used : 0);
    }
}

lks_host_memory lks_host_memory_read(const char *root) {
    static const cgroup_version versions[] = {
        {"::", "/sys/fs/cgroup", "memory.max", "anon ", "shmem "},
        {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ", "total_shmem "},
    };
    uint64_t total = read_number(root, "proc/meminfo", "MemTotal:");
    uint64_t available = read_number(root, "proc/meminfo", "MemAvailable:");
    lks_host_memory memory;
    memory.limit =
        total != UNKNOWN ? total * 1024 : (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    memory.available = available != UNKNOWN ? available * 1024 : memory.limit;
    FILE *groups = open_in(root, "proc/self/cgroup");
    char line[PATH_MAX / 2];
    while (groups && fgets(line, sizeof line, groups)) {
        char *controllers = line + strcspn(line, ":");
        for (size_t i = 0; i < sizeof versions / sizeof *versions; i++)
            if (strncmp(controllers, versions[i].marker, strlen(versions[i].marker)) == 0)
                walk_up(&memory, root, &versions[i], controllers + strlen(versions[i].marker));
    }
    if (groups)
        fclose(groups);
    return memory;
}
