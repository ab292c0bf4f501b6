#include "daemon/text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>
#include <stdlib.h>

#include "daemon/text/tokenizer/unicode.h"

struct lks_pattern {
    lks_buffer source;
    pcre2_code *code; /* NULL for a literal */
};

struct lks_matcher {
    pcre2_match_data *data;
    pcre2_match_context *context;
    pcre2_jit_stack *stack; /* made when the default 32 KiB first runs out */
};

/* White_Space, spelled out: PCRE2's \s also takes U+180E, and it knows the property only from 10.40. */
#define SPACES                                                                                               \
    "\\t-\\r \\x{85}\\x{a0}\\x{1680}\\x{2000}-\\x{200a}\\x{2028}\\x{2029}\\x{202f}\\x{205f}\\x{3000}"

/* Each of these copies the construct at the start of `rest` and returns its length, or 0 to refuse it. */

static size_t translate_escape(const char *rest, bool in_class, lks_buffer *out) {
    char name = rest[1];
    if (name == 's' || (name == 'S' && !in_class)) {
        lks_buffer_puts(out, name == 'S' ? "[^" SPACES "]" : in_class ? SPACES : "[" SPACES "]");
        return 2;
    }
    if (name == '\0' || (isalnum((unsigned char)name) && !strchr("dDpPrntfxuAz", name)))
        return 0;
    const char *brace = rest[2] == '{' && strchr("pPx", name) ? strchr(rest, '}') : NULL;
    size_t length = brace ? (size_t)(brace - rest) + 1 : 2;
    if (name == 'u' && strspn(rest + 2, "0123456789abcdefABCDEF") >= 4) {
        lks_buffer_printf(out, "\\x{%.4s}", rest + 2);
        return 6;
    }
    lks_buffer_append(out, rest, length);
    return length;
}

static size_t translate_plain(const char *rest, bool *in_class, lks_buffer *out) {
    /* Nested and intersected classes; a repeated interval, an interval with no minimum, and (?m). */
    static const char *const inside[] = {"[", "&&", NULL}, *const outside[] = {"}+", "{,",  "(?m",
                                                                               "[]", "[^]", NULL};
    for (const char *const *unlike = *in_class ? inside : outside; *unlike; unlike++)
        if (strncmp(rest, *unlike, strlen(*unlike)) == 0)
            return 0;
    if (rest[0] == '[' || rest[0] == ']')
        *in_class = rest[0] == '[';
    lks_buffer_append(out, rest, 1);
    return 1;
}

static bool translate(lks_slice source, lks_buffer *out, lks_error *err) {
    bool in_class = false;
    for (size_t at = 0, length = 0; at < source.size; at += length) {
        const char *rest = source.data + at;
        length =
            *rest == '\\' ? translate_escape(rest, in_class, out) : translate_plain(rest, &in_class, out);
        if (length == 0)
            return lks_fail(err, LKS_EUNSUPPORTED,
                            "\"%.2s\" at byte %zu of the regular expression \"%.*s\" is not supported", rest,
                            at, LKS_QUOTED(source));
    }
    return !out->failed || lks_tokenizer_no_memory(err);
}

static bool fail_with_reason(const lks_pattern *pattern, lks_code code, int status, lks_error *err) {
    PCRE2_UCHAR reason[160];
    pcre2_get_error_message(status, reason, sizeof reason);
    return lks_fail(err, code, "the tokenizer's regular expression \"%.*s\" failed: %s",
                    LKS_QUOTED(lks_slice_of_buffer(&pattern->source)), (const char *)reason);
}

static bool compile(lks_pattern *pattern, lks_error *err) {
    lks_buffer translated = {0};
    bool ok = translate(lks_slice_of_buffer(&pattern->source), &translated, err);
    if (ok) {
        int status = 0;
        PCRE2_SIZE offset = 0;
        pattern->code = pcre2_compile((PCRE2_SPTR)translated.data, translated.size,
                                      PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C,
                                      &status, &offset, NULL);
        ok = pattern->code || fail_with_reason(pattern, LKS_EFORMAT, status, err);
    }
    if (ok) /* Where the system forbids JIT, the interpreter finds the same matches. */
        pcre2_jit_compile(pattern->code, PCRE2_JIT_COMPLETE);
    lks_buffer_free(&translated);
    return ok;
}

bool lks_pattern_open(lks_pattern **out, lks_slice source, bool is_regex, lks_error *err) {
    *out = NULL;
    if (source.size == 0)
        return lks_fail(err, LKS_EFORMAT, "a pattern is empty");
    lks_pattern *pattern = calloc(1, sizeof *pattern);
    bool ok = (pattern && lks_buffer_append(&pattern->source, source.data, source.size)) ||
              lks_tokenizer_no_memory(err);
    if (!ok || (is_regex && !compile(pattern, err))) {
        lks_pattern_close(pattern);
        return false;
    }
    *out = pattern;
    return true;
}

void lks_pattern_close(lks_pattern *pattern) {
    if (!pattern)
        return;
    pcre2_code_free(pattern->code);
    lks_buffer_free(&pattern->source);
    free(pattern);
}

lks_matcher *lks_matcher_open(void) {
    lks_matcher *matcher = calloc(1, sizeof *matcher);
    if (!matcher)
        return NULL;
    matcher->data = pcre2_match_data_create(1, NULL);
    matcher->context = pcre2_match_context_create(NULL);
    if (matcher->data && matcher->context)
        return matcher;
    lks_matcher_close(matcher);
    return NULL;
}

void lks_matcher_close(lks_matcher *matcher) {
    if (!matcher)
        return;
    pcre2_match_data_free(matcher->data);
    pcre2_match_context_free(matcher->context);
    pcre2_jit_stack_free(matcher->stack);
    free(matcher);
}

static bool enlarge_stack(lks_matcher *matcher) {
    if (matcher->stack)
        return false;
    matcher->stack = pcre2_jit_stack_create((size_t)1 << 20, (size_t)256 << 20, NULL);
    pcre2_jit_stack_assign(matcher->context, NULL, matcher->stack);
    return matcher->stack != NULL;
}

static bool search(const lks_pattern *pattern, lks_matcher *matcher, lks_slice text, size_t from,
                   lks_match *match, lks_error *err) {
    *match = (lks_match){text.size, text.size, false};
    if (!pattern->code) {
        const char *hit =
            memmem(text.data + from, text.size - from, pattern->source.data, pattern->source.size);
        if (hit)
            *match = (lks_match){(size_t)(hit - text.data), (size_t)(hit - text.data) + pattern->source.size,
                                 true};
        return true;
    }
    /* Room to step back over a run as long as the text, but not for an exponential search. */
    size_t limit = 1000000 + 16 * text.size;
    pcre2_set_match_limit(matcher->context, limit < UINT32_MAX ? (uint32_t)limit : UINT32_MAX);
    int status = 0;
    do /* Checking the UTF-8 again at every match would take quadratic time. */
        status = pcre2_match(pattern->code, (PCRE2_SPTR)text.data, text.size, from, PCRE2_NO_UTF_CHECK,
                             matcher->data, matcher->context);
    while (status == PCRE2_ERROR_JIT_STACKLIMIT && enlarge_stack(matcher));
    if (status < 0)
        return status == PCRE2_ERROR_NOMATCH || fail_with_reason(pattern, LKS_EINVAL, status, err);
    const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(matcher->data);
    *match = (lks_match){bounds[0], bounds[1], true};
    return true;
}

bool lks_pattern_next(const lks_pattern *pattern, lks_matcher *matcher, lks_slice text, lks_match *match,
                      lks_error *err) {
    size_t from = match->end;
    bool follows = match->found;
    if (follows && from == text.size) {
        *match = (lks_match){from, from, false};
        return true;
    }
    if (!search(pattern, matcher, text, from, match, err))
        return false;
    if (!follows || match->end > from)
        return true;
    /* An empty match that touches the previous one does not count. */
    lks_char_next(text, &from);
    return search(pattern, matcher, text, from, match, err);
}
