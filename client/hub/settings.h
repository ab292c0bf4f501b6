/* client/hub/settings.h: the environment variables that the hub's own tools read. */
#ifndef LKS_CLIENT_HUB_SETTINGS_H
#define LKS_CLIENT_HUB_SETTINGS_H

#include "client/hub/disk.h"

typedef struct {
    lks_hub_path endpoint;           /* without a trailing slash */
    char token[2048];                /* empty if there is none */
    lks_hub_path token_source;       /* the variable or file, for messages */
    const char *ca_file, *ca_folder; /* NULL for the system's */
    long stall_seconds;
} lks_hub_network;

bool lks_hub_cache_folder(lks_hub_path *folder, lks_error *err);
/* Fails if the settings forbid the network. */
bool lks_hub_network_settings(lks_hub_network *network, lks_error *err);

#endif
