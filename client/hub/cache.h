/* client/hub/cache.h: what the cache holds. Reading it needs neither the network nor write access. */
#ifndef LKS_CLIENT_HUB_CACHE_H
#define LKS_CLIENT_HUB_CACHE_H

#include "client/hub/repository.h"

/* Sets *path to the complete model that the name selects, or to the empty string. */
bool lks_hub_cache_find(lks_hub_path *path, const lks_hub_repository *repository, lks_error *err);

#endif
