#include "client/hub/quant.h"

#include "proto/buffer.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXTENSION ".gguf"
#define SHARD_PATTERN "-#####-of-#####"

/* The usual trade of size for quality first, then the nearest types that Lockstep runs. */
static const char *const default_quants[] = {
    "Q4_K_M", "Q4_K", "Q4_K_S", "Q5_K_M", "Q5_K_S", "IQ4_XS", "IQ4_NL", "Q4_0",   "Q4_1",   "Q5_0", "Q5_1",
    "Q6_K",   "Q8_0", "BF16",   "F16",    "FP16",   "F32",    "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K",
};

/* '#' stands for a digit. Case is ignored. */
static bool starts_like(const char *text, const char *pattern) {
    for (; *pattern; text++, pattern++) {
        int c = (unsigned char)*text;
        if (*pattern == '#' ? !isdigit(c) : tolower(c) != *pattern)
            return false;
    }
    return true;
}

typedef struct {
    size_t stem_length; /* 0 if this is no GGUF model */
    long shard, shards; /* 1 of 1 for a single file */
} gguf_name;

static gguf_name parse_name(const char *file) {
    const char *base = lks_hub_base_name(file);
    if (!lks_hub_ends_with(file, EXTENSION) || strcasestr(base, "mmproj") || starts_like(base, "imatrix"))
        return (gguf_name){0};
    size_t length = strlen(file) - strlen(EXTENSION);
    if (length <= strlen(SHARD_PATTERN) || !starts_like(file + length - strlen(SHARD_PATTERN), SHARD_PATTERN))
        return (gguf_name){length, 1, 1};
    length -= strlen(SHARD_PATTERN);
    char *end;
    long shard = strtol(file + length + 1, &end, 10);
    return (gguf_name){length, shard, strtol(end + strlen("-of-"), NULL, 10)};
}

bool lks_hub_gguf_stems(lks_hub_files *stems, const lks_hub_files *files, lks_error *err) {
    for (size_t i = 0; i < files->count; i++) {
        const char *file = files->items[i].name;
        lks_hub_path stem;
        if (!lks_hub_path_set(&stem, err, "%.*s", (int)parse_name(file).stem_length, file))
            return false;
        if (stem.text[0] && !lks_hub_files_find(stems, stem.text) &&
            !lks_hub_files_add(stems, stem.text, 0, NULL, err))
            return false;
    }
    return true;
}

bool lks_hub_gguf_has_stem(const char *file, const char *stem) {
    return parse_name(file).stem_length == strlen(stem) && strncmp(file, stem, strlen(stem)) == 0;
}

static const lks_hub_file *find_shard(const lks_hub_files *files, const char *stem, long shard, long shards) {
    for (size_t i = 0; i < files->count; i++) {
        gguf_name name = parse_name(files->items[i].name);
        if (name.shard == shard && name.shards == shards && lks_hub_gguf_has_stem(files->items[i].name, stem))
            return &files->items[i];
    }
    return NULL;
}

bool lks_hub_gguf_files(lks_hub_files *out, const lks_hub_files *files, const char *stem, lks_error *err) {
    /* Some repositories hold a model both whole and in shards. */
    long shards = LONG_MAX;
    for (size_t i = 0; i < files->count; i++) {
        long count = parse_name(files->items[i].name).shards;
        if (count > 0 && count < shards && lks_hub_gguf_has_stem(files->items[i].name, stem))
            shards = count;
    }
    for (long shard = 1; shard <= shards; shard++) {
        const lks_hub_file *file = find_shard(files, stem, shard, shards);
        if (!file)
            return lks_fail(err, LKS_EFORMAT, "shard %ld of %s is missing", shard, stem);
        if (!lks_hub_files_add(out, file->name, file->size, file->hash, err))
            return false;
    }
    return true;
}

static bool starts_with_type(const char *text) {
    static const char *const patterns[] = {"q#", "iq#", "tq#", "f16", "f32", "bf16", "fp16", "fp32", "mxfp#"};
    for (size_t i = 0; i < LKS_COUNT(patterns); i++)
        if (starts_like(text, patterns[i]))
            return true;
    return false;
}

/* The last type that the stem names, with the "UD-" of a dynamic mix; or the whole stem. */
static void find_label(lks_hub_path *label, const char *stem) {
    const char *start = stem;
    size_t length = strlen(stem);
    for (const char *at = stem; *at; at++) {
        if ((at > stem && !strchr("-._/", at[-1])) || !starts_with_type(at))
            continue;
        bool dynamic = at - stem >= 4 && starts_like(at - 4, "-ud-");
        start = dynamic ? at - 3 : at;
        length = (size_t)(at - start) + strcspn(at, "-./");
    }
    snprintf(label->text, sizeof label->text, "%.*s", (int)length, start);
}

/* llama.cpp's names for a drafter that is published beside its model. */
static bool is_sidecar(const char *stem) {
    static const char *const prefixes[] = {"mtp-", "dflash-", "dspark-", "eagle3-"};
    for (size_t i = 0; i < LKS_COUNT(prefixes); i++)
        if (starts_like(lks_hub_base_name(stem), prefixes[i]))
            return true;
    return false;
}

typedef enum { NO_MATCH, MATCHES_ENDING, MATCHES_LABEL, MATCHES_FILE } match;

static bool has_models(const lks_hub_files *stems) {
    for (size_t i = 0; i < stems->count; i++)
        if (!is_sidecar(stems->items[i].name))
            return true;
    return false;
}

static match match_stem(const lks_hub_files *stems, size_t index, const char *quant) {
    const char *stem = stems->items[index].name;
    if (strcasecmp(stem, quant) == 0 || lks_hub_gguf_has_stem(quant, stem))
        return MATCHES_FILE;
    lks_hub_path label;
    find_label(&label, stem);
    if (is_sidecar(stem) && has_models(stems))
        return NO_MATCH;
    if (strcasecmp(label.text, quant) == 0)
        return MATCHES_LABEL;
    bool ending = lks_hub_ends_with(stem, quant) && strchr("-./", stem[strlen(stem) - strlen(quant) - 1]);
    return ending ? MATCHES_ENDING : NO_MATCH;
}

/* Counts the stems that match best, and points at one of them. */
static size_t best_matches(const char **stem, const lks_hub_files *stems, const char *quant) {
    match best = MATCHES_ENDING;
    size_t count = 0;
    for (size_t i = 0; i < stems->count; i++) {
        match quality = match_stem(stems, i, quant);
        if (quality < best)
            continue;
        count = quality > best ? 1 : count + 1;
        best = quality;
        *stem = stems->items[i].name;
    }
    return count;
}

void lks_hub_quant_name(lks_hub_path *name, const lks_hub_files *stems, const char *stem) {
    const char *found = "";
    find_label(name, stem);
    if (best_matches(&found, stems, name->text) != 1 || strcmp(found, stem) != 0)
        snprintf(name->text, sizeof name->text, "%s", stem);
}

/* Adds the choices to the error, as many as fit, and says how many do not. */
static void list_choices(lks_error *err, const lks_hub_files *stems, const char *matching) {
    enum { MOST_LIST_BYTES = 330 };
    lks_buffer list = {0};
    size_t left_out = 0;
    for (size_t i = 0; err && i < stems->count; i++) {
        if (matching && match_stem(stems, i, matching) == NO_MATCH)
            continue;
        lks_hub_path name;
        lks_hub_quant_name(&name, stems, stems->items[i].name);
        if (list.size + strlen(name.text) > MOST_LIST_BYTES)
            left_out++;
        else
            lks_buffer_printf(&list, "%s%s", list.size ? ", " : "", name.text);
    }
    if (left_out > 0)
        lks_buffer_printf(&list, " and %zu more", left_out);
    if (err && list.data)
        lks_error_set(err, err->code, "%s; choose from %s", err->text, list.data);
    lks_buffer_free(&list);
}

bool lks_hub_quant_choose(const char **stem, const lks_hub_files *stems, const char *quant, lks_error *err) {
    if (!quant && stems->count == 1) {
        *stem = stems->items[0].name;
        return true;
    }
    size_t count = quant ? best_matches(stem, stems, quant) : 0;
    for (size_t i = 0; !quant && i < LKS_COUNT(default_quants); i++)
        if ((count = best_matches(stem, stems, default_quants[i])) > 0)
            quant = default_quants[i];
    if (count == 1)
        return true;
    if (count > 1)
        lks_error_set(err, LKS_EUNSUPPORTED, "%zu files match %s", count, quant);
    else if (quant)
        lks_error_set(err, LKS_EUNSUPPORTED, "no file matches %s", quant);
    else
        lks_error_set(err, LKS_EUNSUPPORTED, "name a file after a colon");
    list_choices(err, stems, count > 1 ? quant : NULL);
    return false;
}
