/* daemon/kv/budget.h: chooses the sizes of the arena, the mirror and the context. Pure arithmetic. */
#ifndef LKS_DAEMON_KV_BUDGET_H
#define LKS_DAEMON_KV_BUDGET_H

#include "daemon/kv/host_memory.h"
#include "proto/messages.h"

typedef struct {
    const char *model, *device; /* for messages */
    lks_host_memory host;
    bool own_memory;
    uint64_t device_free; /* with own_memory */
    uint64_t model_bytes; /* weights and scratch */
    uint64_t page_bytes;
    uint32_t model_context, parallel;
    /* The user's flags; 0 is not given. */
    uint32_t context;
    uint64_t kv_size, kv_device_size;
} lks_kv_demand;

/* Refuses, with the numbers, a model or a flag that does not fit. */
bool lks_kv_budget(const lks_kv_demand *demand, lks_load_message *sizes, lks_error *err);

typedef struct {
    char text[24];
} lks_size_text;

/* "512 B", "1.5 GiB" */
lks_size_text lks_size_as_text(uint64_t bytes);

#endif
