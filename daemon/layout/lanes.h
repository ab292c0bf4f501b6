/* daemon/layout/lanes.h: joins workers into lanes by their layers and roles. */
#ifndef LKS_DAEMON_LAYOUT_LANES_H
#define LKS_DAEMON_LAYOUT_LANES_H

#include "daemon/layout/layout.h"

/* Starts a layout with the roles and layers that the flags give. layers=auto starts with them all. */
bool lks_assign_layers(const lks_worker_list *workers, uint32_t n_layers, lks_layout *layout, lks_error *err);
/* Adds the lanes and the segments. Each worker must be in one lane for each of its roles. */
bool lks_form_lanes(const lks_worker_list *workers, uint32_t n_layers, lks_layout *layout, lks_error *err);

#endif
