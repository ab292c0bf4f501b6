/* daemon/layout/experts.h: decides which workers stream their experts, and through how much memory. */
#ifndef LKS_DAEMON_LAYOUT_EXPERTS_H
#define LKS_DAEMON_LAYOUT_EXPERTS_H

#include "daemon/layout/demand.h"

/* For a layout that has its lanes, before its budget. Refuses, with the numbers, a flag that cannot work. */
bool lks_place_experts(const lks_demand *demand, lks_layout *layout, lks_error *err);
/* Of all the workers. */
uint64_t lks_expert_ram_bytes(const lks_layout *layout);

#endif
