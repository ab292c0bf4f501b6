#include "proto/config.h"

#include <errno.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/param.h>

#include "proto/config_line.h"

#define MODEL_KEY "model"
#define READ_BYTES 4096

/* ---- Keys ---- */

bool lks_is_config_key(const lks_flag *flag) {
    return !lks_flag_belongs(flag, LKS_COMMAND_NONE) && flag->commands != LKS_ON(DAEMON);
}

/* The letters to add, drop or change to make one word the other. */
static size_t edit_distance(const char *typed, const char *known) {
    size_t row[LKS_MAX_KEY_BYTES], length = strlen(typed);
    for (size_t i = 0; i <= length; i++)
        row[i] = i;
    for (; *known; known++) {
        size_t diagonal = row[0]++;
        for (size_t i = 1; i <= length; i++) {
            size_t changed = diagonal + (typed[i - 1] != *known);
            diagonal = row[i];
            row[i] = MIN(changed, MIN(row[i], row[i - 1]) + 1);
        }
    }
    return row[length];
}

/* A key that is part of what was typed, as in ctx-size, is near however much was added. */
static size_t slips(const char *typed, const char *known) {
    size_t distance = edit_distance(typed, known);
    return strstr(typed, known) ? MIN(distance, 2) : distance;
}

static bool refuse_key(const char *typed, lks_error *err) {
    const char *nearest = MODEL_KEY;
    for (const lks_flag *flag = lks_flags; flag < lks_flags + lks_n_flags; flag++)
        if (lks_is_config_key(flag) && slips(typed, flag->name) < slips(typed, nearest))
            nearest = flag->name;
    if (slips(typed, nearest) > (strlen(typed) + 1) / 2)
        return lks_fail(err, LKS_EINVAL, "unknown key '%s'; a key is model or the name of a flag", typed);
    return lks_fail(err, LKS_EINVAL, "unknown key '%s'; did you mean '%s'?", typed, nearest);
}

static bool find_key(const char *key, const lks_flag **flag, lks_error *err) {
    *flag = lks_flag_find(key, strlen(key));
    if (!*flag)
        return strcmp(key, MODEL_KEY) == 0 || refuse_key(key, err);
    return lks_is_config_key(*flag) || lks_fail(err, LKS_EINVAL, "--%s works only on the command line", key);
}

/* ---- Values ---- */

/* "on" or "off" for the ways in which config files spell them, and any other text as it is. */
static const char *as_on_off(const char *text) {
    static const char *const words[] = {"off", "on", "false", "true", "no", "yes", "0", "1"};
    for (size_t i = 0; i < LKS_COUNT(words); i++)
        if (strcasecmp(text, words[i]) == 0)
            return words[i % 2];
    return text;
}

static bool read_switch(const lks_config_line *line, lks_setting *setting, lks_error *err) {
    const char *word = line->value ? as_on_off(line->value) : "on";
    setting->is_off = strcmp(word, "off") == 0;
    return setting->is_off || strcmp(word, "on") == 0 ||
           lks_fail(err, LKS_EINVAL, "%s takes on|off, not '%s'", line->key, word);
}

/* A shell would have expanded the ~ of a flag's path. */
static bool keep_value(const lks_config_line *line, lks_setting *setting, lks_error *err) {
    lks_flag_kind kind = setting->flag ? setting->flag->kind : LKS_FLAG_NAME;
    const char *home = "", *value = line->value;
    if (kind == LKS_FLAG_WORKER || kind == LKS_FLAG_SIZE || kind == LKS_FLAG_COUNTS)
        lks_tidy_spaces(line->value);
    if (kind == LKS_FLAG_ON_OFF || (kind == LKS_FLAG_CHOICE && strstr(setting->flag->value, "on|off")))
        value = as_on_off(value);
    if (kind == LKS_FLAG_NAME && strncmp(value, "~/", 2) == 0 && strcmp(line->key, "api-key") != 0) {
        if (!(home = secure_getenv("HOME")))
            return lks_fail(err, LKS_EINVAL, "%s starts with ~, but HOME is not set", line->key);
        value++;
    }
    if (asprintf(&setting->value, "%s%s", home, value) >= 0)
        return true;
    setting->value = NULL;
    return lks_fail(err, LKS_ENOMEM, "out of memory");
}

/* trial has the lines before this one, since workers add up. */
static bool check_value(const lks_setting *setting, lks_options *trial, lks_error *err) {
    if (!setting->flag)
        return (setting->value && *setting->value) ||
               lks_fail(err, LKS_EINVAL, "model needs a value: a GGUF file, a folder or owner/name[:quant]");
    lks_error cause;
    return lks_flag_read(setting->flag, setting->value, trial, &cause) ||
           lks_fail(err, cause.code, "%s", cause.text + strspn(cause.text, "-"));
}

/* ---- The file ---- */

static bool read_line(lks_config *config, char *text, unsigned number, lks_options *trial, lks_error *err) {
    lks_config_line line;
    const lks_flag *flag = NULL;
    if (!lks_config_line_split(text, &line, err))
        return false;
    if (!*line.key)
        return true;
    if (!find_key(line.key, &flag, err))
        return false;
    const lks_setting *earlier = lks_config_find(config, flag);
    if (earlier && !(flag && flag->kind == LKS_FLAG_WORKER))
        return lks_fail(err, LKS_EINVAL, "%s is already set on line %u", line.key, earlier->line);

    lks_setting setting = {.flag = flag, .line = number};
    bool ok = flag && flag->kind == LKS_FLAG_SWITCH
                  ? read_switch(&line, &setting, err)
                  : (!line.value || keep_value(&line, &setting, err)) && check_value(&setting, trial, err);
    if (ok) /* There is room: only workers repeat, and check_value refuses one too many. */
        config->settings[config->count++] = setting;
    else
        free(setting.value);
    return ok;
}

static bool read_lines(lks_config *config, const char *name, char *text, lks_error *err) {
    lks_options trial;
    lks_options_init(&trial, LKS_COMMAND_NONE);
    for (unsigned number = 1; *text; number++) {
        char *end = text + strcspn(text, "\r\n");
        char *next = end + (*end != '\0') + (strncmp(end, "\r\n", 2) == 0);
        *end = '\0';
        lks_error cause;
        if (!read_line(config, text, number, &trial, &cause))
            return lks_fail(err, cause.code, "%s:%u: %s", name, number, cause.text);
        text = next;
    }
    return true;
}

bool lks_config_parse(lks_config **out, const char *name, const char *text, size_t size, lks_error *err) {
    *out = NULL;
    if (size > 0 && memchr(text, '\0', size))
        return lks_fail(err, LKS_EINVAL, "%s holds NUL bytes, as UTF-16 does; save it as UTF-8 text", name);
    if (size > LKS_MAX_CONFIG_BYTES)
        return lks_fail(err, LKS_EINVAL, "%s is larger than a config file may be (1 MiB)", name);
    lks_config *config = calloc(1, sizeof *config);
    char *copy = strndup(size > 0 ? text : "", size);
    bool ok = config && copy ? read_lines(config, name, copy, err)
                             : lks_fail(err, LKS_ENOMEM, "no memory to read %s", name);
    free(copy);
    if (ok)
        *out = config;
    else
        lks_config_free(config);
    return ok;
}

/* The file may be a pipe or endless, so its size is found by reading. */
static bool read_file(const char *path, lks_buffer *text, lks_error *err) {
    FILE *file = fopen(path, "re");
    if (!file)
        return lks_fail(err, LKS_EIO, "cannot open the config file %s: %s", path, strerror(errno));
    char bytes[READ_BYTES];
    while (!feof(file) && !ferror(file) && !text->failed && text->size <= LKS_MAX_CONFIG_BYTES)
        lks_buffer_append(text, bytes, fread(bytes, 1, sizeof bytes, file));
    bool ok = (!ferror(file) && !text->failed) ||
              lks_fail(err, LKS_EIO, "cannot read the config file %s: %s", path, strerror(errno));
    fclose(file);
    return ok;
}

bool lks_config_load(lks_config **out, const char *path, lks_error *err) {
    *out = NULL;
    lks_buffer text = {0};
    bool ok = read_file(path, &text, err) && lks_config_parse(out, path, text.data, text.size, err);
    lks_buffer_free(&text);
    return ok;
}

const lks_setting *lks_config_find(const lks_config *config, const lks_flag *flag) {
    for (size_t i = 0; config && i < config->count; i++)
        if (config->settings[i].flag == flag)
            return &config->settings[i];
    return NULL;
}

void lks_config_free(lks_config *config) {
    for (size_t i = 0; config && i < config->count; i++)
        free(config->settings[i].value);
    free(config);
}
