/* proto/config.h: the file of --config. Each line is `key = value`, and a key is a flag's name or `model`. */
#ifndef LKS_PROTO_CONFIG_H
#define LKS_PROTO_CONFIG_H

#include "proto/option_table.h"

#define LKS_MAX_CONFIG_BYTES (1 << 20)

typedef struct {
    const lks_flag *flag; /* NULL for `model` */
    char *value;          /* as lks_flag_read takes it, so NULL for a switch */
    bool is_off;          /* a switch that the file leaves unset */
    unsigned line;
} lks_setting;

struct lks_config {
    lks_setting settings[LKS_MAX_FLAGS + LKS_MAX_WORKERS]; /* in the file's order */
    size_t count;
};

/* False for the flags that work only on the command line. */
bool lks_is_config_key(const lks_flag *flag);
/* Reads text[0, size), which may hold any bytes, and checks every value. An error starts with "name:line: ".
 * The caller owns *out, which borrows nothing and is NULL on failure. */
bool lks_config_parse(lks_config **out, const char *name, const char *text, size_t size, lks_error *err);
bool lks_config_load(lks_config **out, const char *path, lks_error *err);
/* The first setting of a flag, or of the model if flag is NULL. NULL if there is none, or no config. */
const lks_setting *lks_config_find(const lks_config *config, const lks_flag *flag);
void lks_config_free(lks_config *config); /* Accepts NULL. */

#endif
