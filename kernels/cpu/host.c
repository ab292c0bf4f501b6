#include "kernels/cpu/host.h"

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Copies what follows `marker` on the first line that has it. */
static bool read_after(const char *folder, const char *name, const char *marker, char *out, size_t size) {
    char path[PATH_MAX], line[1024];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path)
        return false;
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    const char *found = NULL;
    while (!found && fgets(line, sizeof line, file))
        found = strstr(line, marker);
    (void)fclose(file);
    if (!found)
        return false;
    found += strlen(marker);
    (void)snprintf(out, size, "%.*s", (int)strcspn(found, "\n"), found);
    return true;
}

/* Version 2 has "QUOTA PERIOD" in one file, version 1 a file for each. No limit is "max" or -1. */
static uint32_t folder_quota(const char *folder) {
    char text[64], *rest = NULL;
    if (!read_after(folder, "cpu.max", "", text, sizeof text) &&
        !read_after(folder, "cpu.cfs_quota_us", "", text, sizeof text))
        return UINT32_MAX;
    long long quota = strtoll(text, &rest, 10), period = strtoll(rest, NULL, 10);
    if (period == 0 && read_after(folder, "cpu.cfs_period_us", "", text, sizeof text))
        period = strtoll(text, NULL, 10);
    if (quota <= 0 || period <= 0 || quota / period >= UINT32_MAX)
        return UINT32_MAX;
    /* Rounded down: one thread too many gets them all throttled. */
    return quota < period ? 1 : (uint32_t)(quota / period);
}

uint32_t lks_host_quota(const char *root) {
    char group[1024] = "", folder[PATH_MAX];
    bool version_1 = read_after(root, "proc/self/cgroup", ":cpu,cpuacct:", group, sizeof group) ||
                     read_after(root, "proc/self/cgroup", ":cpu:", group, sizeof group);
    if (!version_1)
        read_after(root, "proc/self/cgroup", "0::", group, sizeof group);
    for (uint32_t least = UINT32_MAX;;) {
        (void)snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s%s", root, version_1 ? "/cpu" : "", group);
        uint32_t quota = folder_quota(folder);
        least = quota < least ? quota : least;
        char *slash = strrchr(group, '/');
        if (!slash)
            return least;
        *slash = '\0';
    }
}

/* A core is known by the first of its hardware threads. */
static size_t core_of(size_t cpu) {
    char folder[64], siblings[32];
    (void)snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%zu/topology", cpu);
    if (!read_after(folder, "thread_siblings_list", "", siblings, sizeof siblings))
        return cpu;
    size_t first = strtoul(siblings, NULL, 10);
    return first < CPU_SETSIZE ? first : cpu;
}

static long allowed_cores(void) {
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return sysconf(_SC_NPROCESSORS_ONLN);
    CPU_ZERO(&cores);
    for (size_t cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed))
            CPU_SET(core_of(cpu), &cores);
    return CPU_COUNT(&cores);
}

uint32_t lks_host_cores(void) {
    long allowed = allowed_cores();
    uint32_t cores = allowed > 1 ? (uint32_t)allowed : 1, quota = lks_host_quota("");
    return cores < quota ? cores : quota;
}

void lks_host_cpu_name(char *name, size_t size) {
    if (!read_after("/proc", "cpuinfo", "model name\t: ", name, size))
        (void)snprintf(name, size, "CPU");
}
