#include "proto/config_line.h"

#include <string.h>

#define KEY_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_"

/* The bytes of the white space at text, or 0. Lines that are pasted from a web page have no-break spaces, and
 * files that were joined have a byte order mark in the middle. */
static size_t space_length(const char *text) {
    static const char *const spaces[] = {" ", "\t", "\xC2\xA0", "\xE2\x80\xAF", "\xEF\xBB\xBF"};
    for (size_t i = 0; i < LKS_COUNT(spaces); i++)
        if (strncmp(text, spaces[i], strlen(spaces[i])) == 0)
            return strlen(spaces[i]);
    return 0;
}

static char *skip_spaces(char *text) {
    while (space_length(text))
        text += space_length(text);
    return text;
}

void lks_tidy_spaces(char *text) {
    static const char punctuation[] = ",:=+-";
    char *to = text;
    for (char *from = text, *next; *(next = skip_spaces(from)); from = next + 1) {
        if (next != from && to != text && !strchr(punctuation, to[-1]) && !strchr(punctuation, *next))
            *to++ = ' ';
        *to++ = *next;
    }
    *to = '\0';
}

/* A # starts a comment only after white space, so that a path or a key may hold one. */
static void cut_after_plain_value(char *value) {
    for (char *end = value; *end;) {
        char *next = skip_spaces(end);
        if (!*next || (next != end && *next == '#')) {
            *end = '\0';
            return;
        }
        end = next + 1;
    }
}

/* text is all that follows the key's separator. */
static bool read_value(char *text, lks_config_line *line, lks_error *err) {
    char *start = skip_spaces(text);
    if (*start != '"' && *start != '\'') {
        cut_after_plain_value(text);
        line->value = skip_spaces(text);
        return true;
    }
    for (char *quote = strchr(start + 1, *start); quote; quote = strchr(quote + 1, *start)) {
        const char *after = skip_spaces(quote + 1);
        if (!*after || *after == '#') {
            *quote = '\0';
            line->value = start + 1;
            return true;
        }
    }
    return lks_fail(err, LKS_EINVAL, "the value of %s starts with %c and does not end with one", line->key,
                    *start);
}

/* Not tolower, which follows the locale. */
static char usual_spelling(char letter) {
    return (char)(letter == '_' ? '-' : letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter);
}

bool lks_config_line_split(char *text, lks_config_line *line, lks_error *err) {
    *line = (lks_config_line){0};
    text = skip_spaces(text);
    if (!*text || *text == '#' || *text == ';')
        return true;
    if (*text == '[')
        return lks_fail(err, LKS_EINVAL, "this file has no [sections]; write each line as key = value");
    if (strncmp(text, "--", 2) == 0)
        text += 2;
    size_t length = strspn(text, KEY_CHARACTERS);
    char *after_key = text + length, *next = skip_spaces(after_key);
    bool has_sign = *next == '=' || *next == ':';
    /* The line is not quoted, because it may hold an API key. */
    if (length == 0 || length >= sizeof line->key || (next == after_key && *next && !has_sign))
        return lks_fail(err, LKS_EINVAL, "expected key = value, or a comment that starts with #");
    for (size_t i = 0; i < length; i++)
        line->key[i] = usual_spelling(text[i]);
    return !*next || *next == '#' || read_value(has_sign ? next + 1 : after_key, line, err);
}
