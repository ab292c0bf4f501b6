/* worker/format/settings.h: checked reads of a JSON file's keys or a GGUF's metadata. The first problem is
 * kept and later reads return harmless values, so a run of reads needs one check. */
#ifndef LKS_WORKER_FORMAT_SETTINGS_H
#define LKS_WORKER_FORMAT_SETTINGS_H

#include <jansson.h>
#include <stdint.h>

#include "proto/error.h"

#define LKS_REQUIRED (-1) /* a fallback that makes a missing key a problem */

typedef struct {
    const json_t *object; /* NULL has no keys */
    const char *path;     /* of the file, for messages */
    const char *prefix;   /* keys are looked up as "prefix.key"; may be NULL */
    lks_error *problem;   /* starts zeroed */
} lks_settings;

/* Parses a JSON object as Python writes it. Every number is a real, since whole ones may pass 64 bits, and
 * NaN and Infinity become strings. The caller owns the result, which is NULL on failure. */
json_t *lks_json_parse_object(const char *path, const char *text, size_t size, lks_error *err);
json_t *lks_json_read_object(const char *path, lks_error *err);
/* False unless the value is a whole number from 0 to 2^53. */
bool lks_json_whole(const json_t *value, uint64_t *out);

/* NULL if the key is missing or null. Both make the reads below return their fallback. */
const json_t *lks_setting(const lks_settings *settings, const char *key);
uint32_t lks_setting_count(const lks_settings *settings, const char *key, int64_t fallback, uint32_t least,
                           uint32_t most);
double lks_setting_real(const lks_settings *settings, const char *key, double fallback);
double lks_setting_positive(const lks_settings *settings, const char *key, double fallback);
bool lks_setting_flag(const lks_settings *settings, const char *key, bool fallback);
const char *lks_setting_text(const lks_settings *settings, const char *key, const char *fallback);
/* The keys of a nested object. */
lks_settings lks_setting_group(const lks_settings *settings, const char *key);

/* Records a problem, after the file's path, unless there is one already. */
void lks_settings_refuse(const lks_settings *settings, lks_code code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* False, with the first problem in err, if there was one. */
bool lks_settings_check(const lks_settings *settings, lks_error *err);

#endif
