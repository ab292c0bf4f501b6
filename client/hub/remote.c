#include "client/hub/remote.h"

#include "proto/buffer.h"

#include <ctype.h>
#include <jansson.h>
#include <string.h>

enum { MOST_ANSWER_BYTES = 64 << 20, MOST_PAGES = 1000 };
/* Far above any real file, and low enough that a sum of sizes cannot wrap. */
static const json_int_t MOST_FILE_BYTES = (json_int_t)1 << 46;

typedef struct {
    lks_hub_sink sink;
    lks_buffer body;
} memory_sink;

static bool restart_memory(lks_hub_sink *sink, lks_error *err) {
    (void)err;
    lks_buffer_truncate(&((memory_sink *)sink)->body, 0);
    sink->received = 0;
    return true;
}

static bool write_memory(lks_hub_sink *sink, const char *bytes, size_t size, lks_error *err) {
    sink->received += size;
    return (sink->received <= MOST_ANSWER_BYTES &&
            lks_buffer_append(&((memory_sink *)sink)->body, bytes, size)) ||
           lks_fail(err, LKS_EFORMAT, "the hub's description of the model is too large");
}

static bool get_json(json_t **out, lks_hub_http *http, const char *url, lks_error *err) {
    memory_sink memory = {.sink = {.restart = restart_memory, .write = write_memory}};
    bool ok = lks_hub_http_get(http, url, &memory.sink, err);
    *out = ok ? json_loadb(memory.body.data, memory.body.size, 0, NULL) : NULL;
    lks_buffer_free(&memory.body);
    if (ok && !*out)
        return lks_fail(err, LKS_EFORMAT, "the hub's answer is not JSON; check HF_ENDPOINT and any proxy");
    return ok;
}

static const char *string_at(const json_t *object, const char *key) {
    const char *value = json_string_value(json_object_get(object, key));
    return value ? value : "";
}

static bool read_commit(lks_hub_revision *out, lks_hub_http *http, const char *id, lks_error *err) {
    lks_hub_path url;
    json_t *info;
    if (!lks_hub_path_set(&url, err, "%s/api/models/%s/revision/main", lks_hub_http_endpoint(http), id) ||
        !get_json(&info, http, url.text, err))
        return false;
    const char *commit = string_at(info, "sha");
    bool ok = lks_hub_is_hex(commit, LKS_HUB_SHA1_DIGITS);
    if (ok)
        memcpy(out->commit, commit, sizeof out->commit);
    json_decref(info);
    return ok || lks_fail(err, LKS_EFORMAT, "the hub names no valid commit for the model");
}

static bool add_page(lks_hub_files *files, const json_t *page, lks_error *err) {
    if (!json_is_array(page))
        return lks_fail(err, LKS_EFORMAT, "the hub's list of files is not a list");
    for (size_t i = 0; i < json_array_size(page); i++) {
        const json_t *entry = json_array_get(page, i), *lfs = json_object_get(entry, "lfs");
        if (strcmp(string_at(entry, "type"), "file") != 0)
            continue;
        const json_t *contents = json_is_object(lfs) ? lfs : entry, *size = json_object_get(contents, "size");
        const char *name = string_at(entry, "path");
        json_int_t bytes = json_integer_value(size);
        if (!json_is_integer(size) || bytes < 0 || bytes > MOST_FILE_BYTES)
            return lks_fail(err, LKS_EFORMAT, "the hub gives no valid size for %s", name);
        if (!lks_hub_files_add(files, name, (uint64_t)bytes, string_at(contents, "oid"), err))
            return false;
    }
    return true;
}

bool lks_hub_remote_revision(lks_hub_revision *out, lks_hub_http *http, const char *id, lks_error *err) {
    *out = (lks_hub_revision){0};
    lks_hub_path url;
    bool ok = read_commit(out, http, id, err) &&
              lks_hub_path_set(&url, err, "%s/api/models/%s/tree/%s?recursive=true&expand=false",
                               lks_hub_http_endpoint(http), id, out->commit);
    for (int pages = 0; ok && url.text[0]; pages++) {
        if (pages == MOST_PAGES)
            return lks_fail(err, LKS_EFORMAT, "the hub's list of files has over %d pages", MOST_PAGES);
        json_t *page;
        ok = get_json(&page, http, url.text, err) && add_page(&out->files, page, err) &&
             lks_hub_path_set(&url, err, "%s", lks_hub_http_next_page(http));
        json_decref(page);
    }
    return ok;
}

static bool stays_inside(const char *name) {
    for (const char *c = name; *c; c++)
        if (iscntrl((unsigned char)*c) || *c == '\\')
            return false;
    for (const char *part = name;;) {
        size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") == length)
            return false;
        if (!part[length])
            return true;
        part += length + 1;
    }
}

bool lks_hub_remote_check_file(const lks_hub_file *file, lks_error *err) {
    if (!stays_inside(file->name))
        return lks_fail(err, LKS_EFORMAT, "refusing the unsafe file name '%s'", file->name);
    if (file->hash[0] == '*') /* The hub masks hashes from those who may not download. */
        return lks_fail(err, LKS_EIO, "the model is gated: accept its terms on the hub and set HF_TOKEN");
    return lks_hub_is_hex(file->hash, LKS_HUB_SHA1_DIGITS) ||
           lks_hub_is_hex(file->hash, LKS_HUB_SHA256_DIGITS) ||
           lks_fail(err, LKS_EFORMAT, "the hub gives no valid hash for %s", file->name);
}

bool lks_hub_remote_file_url(lks_hub_path *url, const lks_hub_http *http, const char *id, const char *commit,
                             const char *file, lks_error *err) {
    lks_buffer escaped = {0};
    for (const unsigned char *c = (const unsigned char *)file; *c; c++) {
        if ((*c < 0x80 && isalnum(*c)) || strchr("/-._~", *c))
            lks_buffer_append(&escaped, c, 1);
        else
            lks_buffer_printf(&escaped, "%%%02X", *c);
    }
    bool ok = escaped.data && !escaped.failed
                  ? lks_hub_path_set(url, err, "%s/%s/resolve/%s/%s", lks_hub_http_endpoint(http), id, commit,
                                     escaped.data)
                  : lks_fail(err, LKS_ENOMEM, "no memory for the address of %s", file);
    lks_buffer_free(&escaped);
    return ok;
}
