#include "client/lib/json.h"

#include <stdlib.h>
#include <string.h>

#include "proto/utf8.h"

/* Returns the closing quote of the string that opens at `quote`, or the end of the text. */
static char *end_of_string(char *quote) {
    char *at = quote + 1;
    while (*at && *at != '"')
        at += at[0] == '\\' && at[1] ? 2 : 1;
    return at;
}

static void replace_nul_in_keys(char *text) {
    for (char *at = text, *end; (at = strchr(at, '"')) && *(end = end_of_string(at)); at = end + 1) {
        bool is_key = end[1 + strspn(end + 1, " \t\r\n")] == ':';
        for (; is_key && at < end; at += *at == '\\' ? 2 : 1)
            if (strncmp(at, "\\u0000", 6) == 0)
                at[2] = at[3] = at[4] = 'F', at[5] = 'D';
    }
}

json_t *lks_json_parse(const char *text) {
    json_error_t flaw;
    json_t *value = json_loads(text, JSON_ALLOW_NUL, &flaw);
    char *copy = !value && json_error_code(&flaw) == json_error_null_byte_in_key ? strdup(text) : NULL;
    if (copy) {
        replace_nul_in_keys(copy);
        value = json_loads(copy, JSON_ALLOW_NUL, NULL);
        free(copy);
    }
    return value;
}

bool lks_json_set(json_t *object, const char *key, json_t *value, lks_error *err) {
    return json_object_set_new_nocheck(object, key, value) == 0 || lks_out_of_memory(err);
}

bool lks_json_set_text(json_t *object, const char *key, const char *text, size_t size, const char *what,
                       lks_error *err) {
    for (size_t at = 0, length = 0; at < size; at += length)
        if (lks_utf8_next(text + at, size - at, &length) != LKS_UTF8_VALID)
            return lks_fail(err, LKS_EINVAL, "%s is not valid UTF-8: byte 0x%02X at offset %zu", what,
                            (unsigned char)text[at], at);
    return lks_json_set(object, key, json_stringn_nocheck(size ? text : "", size), err);
}

bool lks_json_add_message(json_t *body, const char *role, const char *content, size_t size, lks_error *err) {
    if (!json_is_array(json_object_get(body, "messages")) &&
        !lks_json_set(body, "messages", json_array(), err))
        return false;
    json_t *message = json_object();
    bool ok = lks_json_set_text(message, "role", role, strlen(role), "the role", err) &&
              lks_json_set_text(message, "content", content, size, "the message", err) &&
              (json_array_append(json_object_get(body, "messages"), message) == 0 || lks_out_of_memory(err));
    json_decref(message);
    return ok;
}

json_t *lks_json_from_ids(const uint32_t *ids, size_t count) {
    json_t *array = json_array();
    for (size_t i = 0; array && i < count; i++) {
        if (json_array_append_new(array, json_integer(ids[i])) != 0) {
            json_decref(array);
            return NULL;
        }
    }
    return array;
}

bool lks_json_to_ids(const json_t *array, uint32_t **ids, size_t *count, lks_error *err) {
    *count = 0;
    if (!(*ids = calloc(json_array_size(array) + 1, sizeof **ids)))
        return lks_out_of_memory(err);
    for (; *count < json_array_size(array); ++*count)
        (*ids)[*count] = (uint32_t)json_integer_value(json_array_get(array, *count));
    return true;
}

uint64_t lks_json_count(const json_t *object, const char *key) {
    json_int_t value = json_integer_value(json_object_get(object, key));
    return value > 0 ? (uint64_t)value : 0;
}

const char *lks_json_text(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

bool lks_json_take_error(const json_t *reply, lks_error *err) {
    static const struct {
        const char *name;
        lks_code code;
    } codes[] = {
        {"context_length_exceeded", LKS_ECONTEXT},
        {"unsupported", LKS_EUNSUPPORTED},
        {"unavailable", LKS_EUNAVAILABLE},
        {"internal_error", LKS_EINTERNAL},
    };
    const json_t *error = json_object_get(reply, "error");
    if (!*lks_json_text(error, "message"))
        return false;
    lks_code code = LKS_EINVAL;
    for (size_t i = 0; i < LKS_COUNT(codes); i++)
        if (strcmp(lks_json_text(error, "code"), codes[i].name) == 0)
            code = codes[i].code;
    lks_error_set(err, code, "%s", lks_json_text(error, "message"));
    return true;
}
