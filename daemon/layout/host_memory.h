/* daemon/layout/host_memory.h: how much memory this process may use, from the kernel and its cgroups. */
#ifndef LKS_DAEMON_LAYOUT_HOST_MEMORY_H
#define LKS_DAEMON_LAYOUT_HOST_MEMORY_H

#include <stdint.h>

typedef struct {
    uint64_t limit;     /* RAM, or the tightest cgroup limit */
    uint64_t available; /* what others leave of it now, not counting the page cache against it */
} lks_host_memory;

/* root is put before /proc and /sys: "" for this machine. */
lks_host_memory lks_host_memory_read(const char *root);

#endif
