/* daemon/layout/arrange.h: from the flags and the workers' descriptions to a layout. Pure functions, which
 * refuse with one line that names the workers, layers or sizes at fault. */
#ifndef LKS_DAEMON_LAYOUT_ARRANGE_H
#define LKS_DAEMON_LAYOUT_ARRANGE_H

#include "daemon/layout/demand.h"

/* Refuses a list that is wrong for every model. */
bool lks_arrange_check_flags(const lks_worker_list *workers, lks_error *err);
bool lks_arrange(const lks_demand *demand, lks_layout *layout, lks_error *err);

#endif
