/* What the three shells' completions have in common. */
#include <ctype.h>

#include "deploy/manual/manual.h"

static void add_word(lks_offers *offers, const char *word, size_t length, const char *suffix) {
    size_t used = strlen(offers->words);
    snprintf(offers->words + used, sizeof offers->words - used, "%s%.*s%s", used ? " " : "", (int)length,
             word, suffix);
}

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

/* In a value as --help shows it, such as ngram|PATH|off, a word in lower case stands for itself. */
lks_offers lks_offers_for(const lks_flag *flag) {
    lks_offers offers = {0};
    if (flag->kind == LKS_FLAG_WORKER) {
        add_word(&offers, "cpu", strlen("cpu"), "");
        for (size_t i = 0; i < LKS_GPU_KINDS; i++)
            add_word(&offers, lks_gpu_kinds[i].backend, strlen(lks_gpu_kinds[i].backend), ":0");
        return offers;
    }
    for (const char *word = flag->value; word && *word;) {
        size_t length = strcspn(word, "|");
        bool is_address = starts_with(word, "ADDRESS");
        if (islower((unsigned char)*word))
            add_word(&offers, word, length, "");
        else if (is_address)
            add_word(&offers, "default", strlen("default"), "");
        offers.files |= is_address || starts_with(word, "FILE") || starts_with(word, "PATH");
        offers.folders |= starts_with(word, "DIR");
        word += length + (word[length] == '|');
    }
    return offers;
}

void lks_write_quoted(FILE *out, const char *text, const char *special, const char *quote) {
    for (; *text; text++) {
        if (*text == '\'')
            fputs(quote, out);
        else
            fprintf(out, "%s%c", strchr(special, *text) ? "\\" : "", *text);
    }
}
