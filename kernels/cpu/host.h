/* kernels/cpu/host.h: what Linux says about this machine's processors. */
#ifndef LKS_KERNELS_CPU_HOST_H
#define LKS_KERNELS_CPU_HOST_H

#include <stddef.h>
#include <stdint.h>

/* The physical cores in the affinity mask, limited by the cgroup's quota. At least 1. */
uint32_t lks_host_cores(void);
/* The whole cores that the tightest quota on this process allows, at least 1, or UINT32_MAX without one.
 * `root` is put before the paths under /proc and /sys. */
uint32_t lks_host_quota(const char *root);
void lks_host_cpu_name(char *name, size_t size);

#endif
