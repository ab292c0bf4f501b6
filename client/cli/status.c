#include <inttypes.h>
#include <string.h>

#include "client/cli/commands.h"
#include "client/cli/session.h"

static void print_daemon(const json_t *status) {
    printf("daemon    %s, pid %" PRIu64 ", version %s, %s resident\n", lks_text_label(status, "state").text,
           lks_json_count(status, "pid"), lks_text_label(status, "version").text,
           lks_size_label(lks_json_count(status, "resident_bytes")).text);
    printf("socket    %s\n", lks_text_label(status, "socket").text);
    lks_label host = lks_text_label(status, "host");
    bool is_ipv6 = strchr(host.text, ':');
    if (*host.text)
        printf("tcp       http://%s%s%s:%" PRIu64 "\n", is_ipv6 ? "[" : "", host.text, is_ipv6 ? "]" : "",
               lks_json_count(status, "port"));
}

static void print_model(const json_t *model) {
    printf("model     %s (%s, %s, %s), context %" PRIu64 "\n", lks_text_label(model, "name").text,
           lks_text_label(model, "architecture").text, lks_text_label(model, "weight_type").text,
           lks_size_label(lks_json_count(model, "weight_bytes")).text, lks_json_count(model, "context"));
}

static void print_worker(const json_t *worker) {
    printf("worker    %s: %s, pid %" PRIu64, lks_worker_label(worker).text,
           lks_text_label(worker, "state").text, lks_json_count(worker, "pid"));
    const json_t *layers = json_object_get(worker, "layers"), *roles = json_object_get(worker, "roles");
    if (json_array_size(layers) == 2)
        printf(", layers %lld-%lld", json_integer_value(json_array_get(layers, 0)),
               json_integer_value(json_array_get(layers, 1)));
    for (size_t i = 0; i < json_array_size(roles); i++) {
        const json_t *role = json_array_get(roles, i);
        fputs(i == 0 ? ", " : "+", stdout);
        lks_print_inert(json_string_value(role), json_string_length(role), stdout);
    }
    printf(", %" PRIu64 " restarts, %" PRIu64 " rows in %" PRIu64 " steps, %s resident\n",
           lks_json_count(worker, "restarts"), lks_json_count(worker, "rows"),
           lks_json_count(worker, "steps"), lks_size_label(lks_json_count(worker, "resident_bytes")).text);
}

static void print_pool(const json_t *pool, const char *place) {
    if (lks_json_count(pool, "pages") > 0)
        printf("kv cache  %" PRIu64 " of %" PRIu64 " pages in use and %" PRIu64 " cached, of %s on %s\n",
               lks_json_count(pool, "pages_used"), lks_json_count(pool, "pages"),
               lks_json_count(pool, "pages_cached"), lks_size_label(lks_json_count(pool, "bytes")).text,
               place);
    if (lks_json_count(pool, "checkpoints") > 0)
        printf("          and %" PRIu64 " of %" PRIu64 " checkpoints in use and %" PRIu64 " cached\n",
               lks_json_count(pool, "checkpoints_used"), lks_json_count(pool, "checkpoints"),
               lks_json_count(pool, "checkpoints_cached"));
}

static void print_streaming(const json_t *streaming, const char *place) {
    if (!json_is_object(streaming))
        return;
    printf("experts   %" PRIu64 " stream; room for %" PRIu64 " on %s (%s)",
           lks_json_count(streaming, "experts"), lks_json_count(streaming, "cache_slots"), place,
           lks_size_label(lks_json_count(streaming, "cache_bytes")).text);
    if (lks_json_count(streaming, "ram_bytes") > 0)
        printf(" and %" PRIu64 " on the host (%s)", lks_json_count(streaming, "ram_slots"),
               lks_size_label(lks_json_count(streaming, "ram_bytes")).text);
    printf("\n          %" PRIu64 " hits, %" PRIu64 " misses; %s read (%s)\n",
           lks_json_count(streaming, "hits"), lks_json_count(streaming, "misses"),
           lks_size_label(lks_json_count(streaming, "bytes_read")).text,
           lks_text_label(streaming, "reads").text);
}

static void print_disk(const json_t *disk) {
    printf("disk      %" PRIu64 " pages, %s of %s; %" PRIu64 " read, %" PRIu64 " written, %" PRIu64
           " pending, %" PRIu64 " damaged, %" PRIu64 " failed%s\n",
           lks_json_count(disk, "entries"), lks_size_label(lks_json_count(disk, "bytes")).text,
           lks_size_label(lks_json_count(disk, "limit")).text, lks_json_count(disk, "read"),
           lks_json_count(disk, "written"), lks_json_count(disk, "pending"), lks_json_count(disk, "damaged"),
           lks_json_count(disk, "failed"),
           json_is_true(json_object_get(disk, "ready")) ? "" : "; not in use until the weights are hashed");
}

static void print_draft(const json_t *draft) {
    uint64_t accepted = lks_json_count(draft, "accepted"), cycles = lks_json_count(draft, "cycles");
    lks_label kind = lks_text_label(draft, "kind"), name = lks_text_label(draft, "name");
    if (*name.text)
        printf("drafts    %s (%s)", name.text, kind.text);
    else
        printf("drafts    %s", kind.text);
    if (lks_json_count(draft, "width") > 0)
        printf(", width %" PRIu64, lks_json_count(draft, "width"));
    else if (strcmp(kind.text, "off") != 0)
        printf(", width auto up to %" PRIu64, lks_json_count(draft, "most"));
    printf("; %" PRIu64 " of %" PRIu64 " accepted in %" PRIu64 " cycle%s", accepted,
           lks_json_count(draft, "drafted"), cycles, cycles == 1 ? "" : "s");
    if (cycles > 0)
        printf(", %.2f tokens a cycle", 1 + (double)accepted / (double)cycles);
    putchar('\n');
}

static void print_status(const json_t *status) {
    const json_t *model = json_object_get(status, "model"), *workers = json_object_get(status, "workers");
    print_daemon(status);
    if (json_is_object(model))
        print_model(model);
    for (size_t i = 0; i < json_array_size(workers); i++)
        print_worker(json_array_get(workers, i));
    print_pool(json_object_get(status, "arena"), "the host");
    for (size_t i = 0; i < json_array_size(workers); i++) {
        const json_t *worker = json_array_get(workers, i);
        print_pool(json_object_get(worker, "mirror"), lks_text_label(worker, "device").text);
    }
    for (size_t i = 0; i < json_array_size(workers); i++) {
        const json_t *worker = json_array_get(workers, i);
        print_streaming(json_object_get(worker, "streaming"), lks_text_label(worker, "device").text);
    }
    if (json_is_object(json_object_get(status, "disk")))
        print_disk(json_object_get(status, "disk"));
    printf("requests  %" PRIu64 " running, %" PRIu64 " waiting; %" PRIu64 " tokens read and %" PRIu64
           " generated\n",
           lks_json_count(status, "running"), lks_json_count(status, "waiting"),
           lks_json_count(status, "prompt_tokens"), lks_json_count(status, "generated_tokens"));
    printf("reuse     %" PRIu64 " prompt tokens from the cache; %" PRIu64 " preemptions, %" PRIu64
           " tokens computed again\n",
           lks_json_count(status, "cached_tokens"), lks_json_count(status, "preemptions"),
           lks_json_count(status, "recomputed_tokens"));
    if (lks_json_count(status, "checkpoint_rows") > 0)
        printf("          %" PRIu64 " checkpoints saved, %" PRIu64 " restored, %" PRIu64
               " skipped for want of room\n",
               lks_json_count(status, "checkpoints_saved"), lks_json_count(status, "checkpoints_restored"),
               lks_json_count(status, "checkpoints_skipped"));
    if (json_is_object(json_object_get(status, "draft")))
        print_draft(json_object_get(status, "draft"));
}

bool lks_command_status(const lks_options *options, lks_error *err) {
    lks_session session;
    bool ok = lks_session_open(&session, options, err);
    if (ok && options->json)
        lks_print_json(session.status);
    else if (ok)
        print_status(session.status);
    lks_session_close(&session);
    return ok;
}
