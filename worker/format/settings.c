#include "worker/format/settings.h"

#include <float.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "worker/format/file.h"

static size_t non_finite_length(const char *text, size_t size) {
    static const char *const words[] = {"NaN", "Infinity", "-Infinity"};
    for (size_t i = 0; i < LKS_COUNT(words); i++)
        if (size >= strlen(words[i]) && memcmp(text, words[i], strlen(words[i])) == 0)
            return strlen(words[i]);
    return 0;
}

static void quote_non_finite(const char *text, size_t size, lks_buffer *out) {
    size_t copied = 0, length;
    bool in_string = false;
    for (size_t at = 0; at < size; at++) {
        if (text[at] == '"') {
            in_string = !in_string;
        } else if (in_string) {
            at += text[at] == '\\';
        } else if ((length = non_finite_length(text + at, size - at))) {
            lks_buffer_append(out, text + copied, at - copied);
            lks_buffer_printf(out, "\"%.*s\"", (int)length, text + at);
            copied = at + length;
            at = copied - 1;
        }
    }
    lks_buffer_append(out, text + copied, size - copied);
}

json_t *lks_json_parse_object(const char *path, const char *text, size_t size, lks_error *err) {
    lks_buffer strict = {0};
    json_error_t problem;
    json_t *value = NULL;
    quote_non_finite(text, size, &strict);
    if (strict.failed) {
        lks_error_set(err, LKS_ENOMEM, "no memory to parse %s", path);
    } else if (!(value = json_loadb(strict.data ? strict.data : "", strict.size,
                                    JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &problem))) {
        lks_error_set(err, LKS_EFORMAT, "%s has invalid JSON at line %d, column %d: %s", path, problem.line,
                      problem.column, problem.text);
    } else if (!json_is_object(value)) {
        lks_error_set(err, LKS_EFORMAT, "%s does not hold a JSON object", path);
        json_decref(value);
        value = NULL;
    }
    lks_buffer_free(&strict);
    return value;
}

json_t *lks_json_read_object(const char *path, lks_error *err) {
    lks_buffer text = {0};
    json_t *object = NULL;
    if (lks_file_read_text(path, &text, err))
        object = lks_json_parse_object(path, text.data, text.size, err);
    lks_buffer_free(&text);
    return object;
}

bool lks_json_whole(const json_t *value, uint64_t *out) {
    double number = json_number_value(value);
    bool whole = json_is_number(value) && number >= 0 && number <= 0x1p53 && number == floor(number);
    *out = whole ? (uint64_t)number : 0;
    return whole;
}

void lks_settings_refuse(const lks_settings *settings, lks_code code, const char *format, ...) {
    if (settings->problem->code != LKS_OK)
        return;
    char text[sizeof settings->problem->text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    lks_error_set(settings->problem, code, "%s: %s", settings->path, text);
}

bool lks_settings_check(const lks_settings *settings, lks_error *err) {
    return settings->problem->code == LKS_OK ||
           lks_fail(err, settings->problem->code, "%s", settings->problem->text);
}

typedef struct {
    char text[160];
} full_key;

static const char *spell(const lks_settings *settings, const char *key, full_key *full) {
    if (!settings->prefix)
        return key;
    snprintf(full->text, sizeof full->text, "%s.%s", settings->prefix, key);
    return full->text;
}

const json_t *lks_setting(const lks_settings *settings, const char *key) {
    full_key full;
    const json_t *value = json_object_get(settings->object, spell(settings, key, &full));
    return json_is_null(value) ? NULL : value;
}

static void refuse_value(const lks_settings *settings, const char *key, const char *wanted) {
    full_key full;
    char found[80] = "missing";
    const json_t *value = lks_setting(settings, key);
    if (json_is_number(value))
        snprintf(found, sizeof found, "%.15g", json_number_value(value));
    else if (json_is_string(value))
        snprintf(found, sizeof found, "\"%.60s\"", json_string_value(value));
    else if (value)
        snprintf(found, sizeof found, "%s",
                 json_is_true(value)    ? "true"
                 : json_is_false(value) ? "false"
                                        : "a list or object");
    lks_settings_refuse(settings, LKS_EFORMAT, "%s is %s, but must be %s", spell(settings, key, &full), found,
                        wanted);
}

uint32_t lks_setting_count(const lks_settings *settings, const char *key, int64_t fallback, uint32_t least,
                           uint32_t most) {
    const json_t *value = lks_setting(settings, key);
    uint64_t count;
    if (!value && fallback != LKS_REQUIRED)
        return (uint32_t)fallback;
    if (lks_json_whole(value, &count) && count >= least && count <= most)
        return (uint32_t)count;
    char wanted[64];
    snprintf(wanted, sizeof wanted, "a whole number from %u to %u", least, most);
    refuse_value(settings, key, wanted);
    return least;
}

double lks_setting_real(const lks_settings *settings, const char *key, double fallback) {
    const json_t *value = lks_setting(settings, key);
    if (value && !json_is_number(value))
        refuse_value(settings, key, "a number");
    return json_is_number(value) ? json_number_value(value) : fallback;
}

double lks_setting_positive(const lks_settings *settings, const char *key, double fallback) {
    const json_t *value = lks_setting(settings, key);
    if (!value && fallback != LKS_REQUIRED)
        return fallback;
    if (json_number_value(value) >= FLT_MIN && json_number_value(value) <= FLT_MAX)
        return json_number_value(value);
    refuse_value(settings, key, "a positive number that f32 can hold");
    return 1;
}

bool lks_setting_flag(const lks_settings *settings, const char *key, bool fallback) {
    const json_t *value = lks_setting(settings, key);
    uint64_t number;
    if (!value)
        return fallback;
    if (lks_json_whole(value, &number) && number <= 1)
        return number == 1;
    if (!json_is_boolean(value))
        refuse_value(settings, key, "true or false");
    return json_is_true(value);
}

const char *lks_setting_text(const lks_settings *settings, const char *key, const char *fallback) {
    const json_t *value = lks_setting(settings, key);
    if (value && !json_is_string(value))
        refuse_value(settings, key, "a string");
    return json_is_string(value) ? json_string_value(value) : fallback;
}

lks_settings lks_setting_group(const lks_settings *settings, const char *key) {
    const json_t *value = lks_setting(settings, key);
    if (value && !json_is_object(value))
        refuse_value(settings, key, "an object");
    return (lks_settings){json_is_object(value) ? value : NULL, settings->path, NULL, settings->problem};
}
