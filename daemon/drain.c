#include "daemon/drain.h"

#include "proto/log.h"

#define CHECK_MS 20

static void on_clock(uv_timer_t *clock) {
    const lks_drain *drain = clock->data;
    lks_api *api = drain->api;
    unsigned unfinished = lks_http_count_awaited(api->server);
    if (unfinished > 0 && uv_now(api->loop) < drain->deadline)
        return;
    if (unfinished > 0)
        lks_log(LKS_LOG_WARN, "--drain-timeout %u has passed: ending %u unfinished request%s",
                api->options->drain_timeout, unfinished, unfinished == 1 ? "" : "s");
    api->stop(api->context);
}

void lks_drain_begin(lks_drain *drain, lks_api *api) {
    if (api->is_draining || api->is_stopping)
        return;
    api->is_draining = true;
    lks_http_drain(api->server);
    unsigned unfinished = lks_http_count_awaited(api->server), seconds = api->options->drain_timeout;
    lks_log(LKS_LOG_INFO, "draining: waiting up to %u s for %u request%s", seconds, unfinished,
            unfinished == 1 ? "" : "s");
    drain->api = api;
    drain->deadline = uv_now(api->loop) + (uint64_t)seconds * 1000;
    uv_timer_init(api->loop, &drain->clock);
    drain->clock.data = drain;
    uv_timer_start(&drain->clock, on_clock, 0, CHECK_MS);
}

void lks_drain_close(lks_drain *drain) {
    if (drain->api)
        uv_close((uv_handle_t *)&drain->clock, NULL);
}
