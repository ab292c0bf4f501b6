/* Unicode case changes. The characters that one turns into are as trusted as it was. */
#include "daemon/text/jinja/builtins.h"

#include <string.h>
#include <utf8proc.h>

enum { DOTTED_I = 0x130, DOT_ABOVE = 0x307, SIGMA = 0x3A3, FINAL_SIGMA = 0x3C2, LONGEST_FOLD = 4 };

static bool is_upper(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_LU ||
           (category != UTF8PROC_CATEGORY_LT && utf8proc_tolower(code) != code);
}

static bool is_lower(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_LL ||
           (category != UTF8PROC_CATEGORY_LT && utf8proc_toupper(code) != code);
}

static bool is_cased(int32_t code) {
    return is_lower(code) || is_upper(code) || utf8proc_category(code) == UTF8PROC_CATEGORY_LT;
}

static bool is_case_ignorable(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
           category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
           category == UTF8PROC_CATEGORY_SK || code == '\'' || code == '.' || code == ':' || code == 0xB7 ||
           code == 0x2018 || code == 0x2019;
}

static bool cased_beside(const jtext *text, size_t offset, bool after) {
    while (after ? offset < text->size : offset > 0) {
        size_t next = after ? offset : lks_j_previous_offset(text, offset);
        size_t start = next;
        int32_t code = lks_j_next_char(text, &next);
        if (!is_case_ignorable(code))
            return is_cased(code);
        offset = after ? next : start;
    }
    return false;
}

static void write_lower(jcontext *c, const jtext *text, size_t at) {
    bool untrusted = lks_j_untrusted_at(text, at);
    size_t next = at;
    int32_t code = lks_j_next_char(text, &next);
    bool final_sigma = code == SIGMA && cased_beside(text, at, false) && !cased_beside(text, next, true);
    lks_j_write_char(c, final_sigma ? FINAL_SIGMA : utf8proc_tolower(code), untrusted);
    if (code == DOTTED_I)
        lks_j_write_char(c, DOT_ABOVE, untrusted);
}

/* utf8proc maps one character to one. Those that become several, as ß does, also fold to several. */
static void write_upper(jcontext *c, int32_t code, bool title, bool untrusted) {
    int32_t folded[LONGEST_FOLD];
    utf8proc_ssize_t count = 1;
    if (code >= 0x80 && !is_upper(code))
        count = utf8proc_decompose_char(code, folded, LONGEST_FOLD, UTF8PROC_CASEFOLD, NULL);
    if (count < 2 || count > LONGEST_FOLD) {
        lks_j_write_char(c, title ? utf8proc_totitle(code) : utf8proc_toupper(code), untrusted);
        return;
    }
    for (utf8proc_ssize_t i = 0; i < count; i++)
        lks_j_write_char(c, title && i ? folded[i] : utf8proc_toupper(folded[i]), untrusted);
}

static bool starts_word(jcasing casing, int32_t previous) {
    if (casing == J_TITLE)
        return !is_cased(previous);
    return casing == J_TITLE_FILTER &&
           (lks_j_is_space(previous) || (previous > 0 && previous < 0x80 && strchr("-({[<", previous)));
}

const jtext *lks_j_change_case(jcontext *c, const jtext *text, jcasing casing) {
    size_t start = c->output.size;
    int32_t previous = 0;
    for (size_t at = 0, next = 0; at < text->size; at = next) {
        int32_t code = lks_j_next_char(text, &next);
        if (casing == J_UPPER || (casing != J_LOWER && (at == 0 || starts_word(casing, previous))))
            write_upper(c, code, casing == J_TITLE || casing == J_CAPITALIZE, lks_j_untrusted_at(text, at));
        else
            write_lower(c, text, at);
        previous = code;
    }
    return lks_j_take(c, start);
}

bool lks_j_has_case(jcontext *c, const jtext *text, jcasing casing) {
    bool found = false;
    lks_j_spend(c, text->length);
    for (size_t at = 0; at < text->size;) {
        int32_t code = lks_j_next_char(text, &at);
        if (casing == J_UPPER ? is_upper(code) : is_lower(code))
            found = true;
        else if (is_cased(code))
            return false;
    }
    return found;
}
