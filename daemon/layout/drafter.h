/* daemon/layout/drafter.h: which workers run the drafter that --draft names. Every lane needs one, even a
 * lane that only prefills, because the drafter's K and V are part of each page. */
#ifndef LKS_DAEMON_LAYOUT_DRAFTER_H
#define LKS_DAEMON_LAYOUT_DRAFTER_H

#include "daemon/layout/demand.h"

/* Whether the worker gets the drafter if it holds the last layer or only drafts. It follows from the flags,
 * so that layers=auto can leave room. */
bool lks_may_host_drafter(const lks_demand *demand, uint32_t worker);
/* Gives every lane its drafter, and adds the drafter's segment. Does nothing without a drafter's files. */
bool lks_place_drafter(const lks_demand *demand, lks_layout *layout, lks_error *err);

#endif
