/* Reads and writes the value of one flag. */
#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "proto/option_table.h"

#define DIGITS "0123456789"

bool lks_read_whole(const char *text, const char **end, uint64_t *value) {
    if (!isdigit((unsigned char)*text))
        return false;
    char *after = NULL;
    errno = 0;
    *value = strtoull(text, &after, 10);
    *end = after;
    return errno == 0;
}

static bool read_unit(const char *text, unsigned *shift) {
    static const char units[] = "KMGT";
    const char *unit = *text ? strchr(units, toupper((unsigned char)*text)) : NULL;
    *shift = unit ? 10 * (unsigned)(unit - units + 1) : 0;
    if (unit)
        text++;
    return !*text || strcasecmp(text, "B") == 0 || (unit && strcasecmp(text, "iB") == 0);
}

bool lks_parse_size(const char *text, uint64_t *bytes) {
    uint64_t whole = 0;
    if (!lks_read_whole(text, &text, &whole))
        return false;
    /* Not strtod: a program that uses the library may have set a locale with a decimal comma. */
    double fraction = 0;
    size_t decimals = *text == '.' ? strspn(text + 1, DIGITS) : 0;
    for (size_t i = decimals; i > 0; i--)
        fraction = (fraction + (text[i] - '0')) / 10;
    text += decimals ? decimals + 1 : 0;
    unsigned shift = 0;
    if (!read_unit(text + strspn(text, " "), &shift) || (decimals && !shift))
        return false;
    if (whole > (uint64_t)INT64_MAX >> shift)
        return false;
    *bytes = (whole << shift) + (uint64_t)(fraction * (double)(UINT64_C(1) << shift));
    return true;
}

static bool in_range(const lks_flag *flag, uint64_t value) {
    return value >= (uint64_t)flag->least && value <= (uint64_t)flag->most;
}

/* Counts of tokens are often written as 8K. */
static bool read_count(const lks_flag *flag, const char *text, const char **end, uint32_t *count) {
    uint64_t value = 0;
    if (!lks_read_whole(text, end, &value) || value > UINT32_MAX)
        return false;
    int unit = toupper((unsigned char)**end);
    if (unit == 'K' || unit == 'M') {
        value <<= unit == 'K' ? 10 : 20;
        ++*end;
    }
    *count = (uint32_t)value;
    return in_range(flag, value);
}

static bool read_counts(const lks_flag *flag, const char *text, lks_count_list *list) {
    for (list->count = 0; list->count < LKS_MAX_LIST; text += 1 + strspn(text + 1, " ")) {
        if (!read_count(flag, text, &text, &list->items[list->count++]))
            return false;
        if (*text != ',')
            return !*text;
    }
    return false;
}

/* The place of text among "a|b|c", or -1. */
static int find_choice(const char *choices, const char *text) {
    for (int place = 0;; place++) {
        size_t length = strcspn(choices, "|");
        if (strlen(text) == length && strncasecmp(choices, text, length) == 0)
            return place;
        if (!choices[length])
            return -1;
        choices += length + 1;
    }
}

static const char *choice_at(const char *choices, int place) {
    for (; place > 0; place--)
        choices += strcspn(choices, "|") + 1;
    return choices;
}

/* People write Q8_0 as often as q8_0; consumers get one spelling. */
static const char *canonical_choice(const char *text) {
    static const char *const words[] = {"portable", "tensor", "q8_0", "q4_0", "auto", "on", "off"};
    for (size_t i = 0; i < LKS_COUNT(words); i++)
        if (strcasecmp(words[i], text) == 0)
            return words[i];
    return text;
}

static bool read_real(const lks_flag *flag, const char *text, double *value) {
    char *end = NULL;
    *value = strtod(text, &end);
    return end != text && !*end && *value >= (double)flag->least && *value <= (double)flag->most;
}

/* People also count a block with the token that it follows, so one more than the most means the most. */
static bool read_width(const lks_flag *flag, const char *text, uint32_t *width) {
    const char *end = NULL;
    uint64_t value = 0;
    bool is_number = lks_read_whole(text, &end, &value) && !*end;
    value -= value == (uint64_t)flag->most + 1;
    *width = (uint32_t)value;
    return is_number ? in_range(flag, value) : strcasecmp(text, "auto") == 0;
}

static bool read_value(const lks_flag *flag, const char *text, void *field) {
    const char *end = NULL;
    uint64_t whole = 0;
    int place = text && flag->value ? find_choice(flag->value, text) : -1;
    if (flag->kind == LKS_FLAG_SWITCH) {
        *(bool *)field = true;
        return !text;
    }
    if (!text)
        return false;
    switch (flag->kind) {
    case LKS_FLAG_ON_OFF:
        *(bool *)field = place == 0;
        return place >= 0;
    case LKS_FLAG_TEXT:
    case LKS_FLAG_NAME:
        *(const char **)field = text;
        return *text || flag->kind == LKS_FLAG_TEXT;
    case LKS_FLAG_CHOICE:
        *(const char **)field = canonical_choice(text);
        return place >= 0;
    case LKS_FLAG_LEVEL:
        *(lks_log_level *)field = place < 0 ? LKS_LOG_INFO : (lks_log_level)place;
        return place >= 0;
    case LKS_FLAG_COUNT:
        return read_count(flag, text, &end, field) && !*end;
    case LKS_FLAG_COUNTS:
        return read_counts(flag, text, field);
    case LKS_FLAG_WIDTH:
        return read_width(flag, text, field);
    case LKS_FLAG_INTEGER:
        if (!lks_read_whole(text, &end, &whole) || *end || !in_range(flag, whole))
            return false;
        *(int64_t *)field = (int64_t)whole;
        return true;
    case LKS_FLAG_SIZE:
        return lks_parse_size(text, field) && in_range(flag, *(uint64_t *)field);
    case LKS_FLAG_REAL:
        return read_real(flag, text, field);
    default:
        return false; /* an empty --worker */
    }
}

static void describe_value(const lks_flag *flag, char *text, size_t size) {
    const char *words = flag->value, *numbers = NULL;
    if (flag->kind == LKS_FLAG_SWITCH)
        words = "no value";
    else if (flag->kind == LKS_FLAG_SIZE)
        words = "a size such as 512M or 16G";
    else if (flag->kind == LKS_FLAG_WORKER)
        words = "cpu, cuda:N or hip:N";
    else if (flag->kind == LKS_FLAG_COUNT || flag->kind == LKS_FLAG_INTEGER)
        numbers = "a whole number";
    else if (flag->kind == LKS_FLAG_COUNTS)
        numbers = "up to 16 whole numbers, split by commas,";
    else if (flag->kind == LKS_FLAG_WIDTH)
        numbers = "auto or a whole number";
    else if (flag->kind == LKS_FLAG_REAL)
        numbers = "a number";
    if (numbers)
        snprintf(text, size, "%s from %" PRId64 " to %" PRId64, numbers, flag->least, flag->most);
    else
        snprintf(text, size, "%s", words);
}

bool lks_flag_read(const lks_flag *flag, const char *value, lks_options *options, lks_error *err) {
    if (flag->kind == LKS_FLAG_WORKER && value && *value)
        return lks_worker_list_add(&options->workers, value, err);
    lks_options changed = *options;
    if (read_value(flag, value, (char *)&changed + flag->offset)) {
        *options = changed;
        return true;
    }
    char wanted[128];
    describe_value(flag, wanted, sizeof wanted);
    if (!value)
        return lks_fail(err, LKS_EINVAL, "--%s needs a value: %s", flag->name, wanted);
    return lks_fail(err, LKS_EINVAL, "--%s takes %s, not '%s'", flag->name, wanted, value);
}

static void write_value(const lks_flag *flag, const void *field, size_t item, lks_buffer *words) {
    if (flag->kind == LKS_FLAG_ON_OFF || flag->kind == LKS_FLAG_LEVEL) {
        int place = flag->kind == LKS_FLAG_LEVEL ? (int)*(const lks_log_level *)field : !*(const bool *)field;
        const char *word = choice_at(flag->value, place);
        lks_buffer_printf(words, "=%.*s", (int)strcspn(word, "|"), word);
    } else if (flag->kind == LKS_FLAG_WORKER) {
        const lks_worker_option *worker = &((const lks_worker_list *)field)->items[item];
        lks_buffer_printf(words, "=%s", lks_worker_as_text(worker).text);
    } else if (flag->kind == LKS_FLAG_WIDTH && *(const uint32_t *)field == 0) {
        lks_buffer_printf(words, "=auto");
    } else if (flag->kind == LKS_FLAG_COUNT || flag->kind == LKS_FLAG_WIDTH) {
        lks_buffer_printf(words, "=%" PRIu32, *(const uint32_t *)field);
    } else if (flag->kind == LKS_FLAG_INTEGER || flag->kind == LKS_FLAG_SIZE) {
        lks_buffer_printf(words, "=%" PRId64, *(const int64_t *)field);
    } else if (flag->kind != LKS_FLAG_SWITCH) { /* a daemon takes no real number and no list */
        lks_buffer_printf(words, "=%s", *(const char *const *)field);
    }
}

size_t lks_flag_write(const lks_flag *flag, const lks_options *options, lks_buffer *words) {
    const void *field = (const char *)options + flag->offset;
    size_t count = flag->kind == LKS_FLAG_WORKER ? ((const lks_worker_list *)field)->count : 1;
    for (size_t item = 0; item < count; item++) {
        lks_buffer_printf(words, "--%s", flag->name);
        write_value(flag, field, item, words);
        lks_buffer_append(words, "", 1);
    }
    return count;
}
