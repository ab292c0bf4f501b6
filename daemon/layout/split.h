/* daemon/layout/split.h: layers=auto. The workers that have it, and have the same roles, divide the model
 * among them in the order of their flags. */
#ifndef LKS_DAEMON_LAYOUT_SPLIT_H
#define LKS_DAEMON_LAYOUT_SPLIT_H

#include "daemon/layout/demand.h"

/* Refuses flags that would leave open who splits what. */
bool lks_split_check_flags(const lks_worker_list *workers, lks_error *err);
/* Sets the layers of those workers, so that the fewest KV pages that any has room for are as many as can be.
 */
bool lks_split_by_memory(const lks_demand *demand, lks_layout *layout, lks_error *err);

#endif
