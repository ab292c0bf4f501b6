#include "daemon/text/reply/syntax.h"

#include <ctype.h>
#include <string.h>

#define DSML "｜DSML｜"
#define TAIL_TOKENS 24

static const char *const spellings[] = {
    "<think>",      "</think>",  "[THINK]", "[/THINK]",       "<tool_call>", "</tool_call>",
    "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]",  "<|python_tag|>", DSML};

static const char *spelling_at(const char *bytes, size_t size) {
    for (size_t i = 0; i < LKS_COUNT(spellings); i++)
        if (strlen(spellings[i]) <= size && memcmp(bytes, spellings[i], strlen(spellings[i])) == 0)
            return spellings[i];
    return NULL;
}

bool lks_is_marker(const lks_tokenizer *tokenizer, int32_t token) {
    size_t size = 0;
    const char *bytes = lks_tokenizer_bytes(tokenizer, token, false, &size);
    const char *spelling = lks_tokenizer_is_control(tokenizer, token) ? spelling_at(bytes, size) : NULL;
    return spelling && strlen(spelling) == size;
}

static bool has_token(const lks_tokenizer *tokenizer, const char *spelling) {
    return spelling && lks_is_marker(tokenizer, lks_tokenizer_find(tokenizer, spelling));
}

static void mark(const lks_tokenizer *tokenizer, lks_marker marker, const char *text) {
    for (; *text; *marker++ = *text++)
        if (has_token(tokenizer, spelling_at(text, strlen(text))))
            *marker++ = LKS_MARK[0];
    *marker = '\0';
}

lks_call_style lks_find_call_style(const char *source) {
    if (strstr(source, DSML))
        return LKS_CALLS_DSML;
    if (strstr(source, "[TOOL_CALLS]"))
        return strstr(source, "[ARGS]") ? LKS_CALLS_NAMED : LKS_CALLS_LIST;
    if (strstr(source, "<tool_call>"))
        return strstr(source, "<function=") ? LKS_CALLS_XML : LKS_CALLS_HERMES;
    return LKS_CALLS_BARE;
}

void lks_syntax_init(lks_syntax *syntax, const lks_tokenizer *tokenizer, const char *source,
                     lks_call_style style) {
    static const char *const texts[][8] = {
        [LKS_CALLS_BARE] = {"<|python_tag|>"},
        [LKS_CALLS_HERMES] = {"<tool_call>", "</tool_call>"},
        [LKS_CALLS_XML] = {"<tool_call>", "</tool_call>", "<function=", "</function>",
                           "<parameter=", "</parameter>"},
        [LKS_CALLS_LIST] = {"[TOOL_CALLS]", [6] = "[CALL_ID]", "[ARGS]"},
        [LKS_CALLS_NAMED] = {"[TOOL_CALLS]", [6] = "[CALL_ID]", "[ARGS]"},
        [LKS_CALLS_DSML] = {"<" DSML "tool_calls>", "</" DSML "tool_calls>", "<" DSML "invoke name=\"",
                            "</" DSML "invoke>", "<" DSML "parameter name=\"", "</" DSML "parameter>"},
    };
    *syntax = (lks_syntax){.tokenizer = tokenizer, .style = style};
    char *markers[] = {syntax->calls,     syntax->calls_end,     syntax->function, syntax->function_end,
                       syntax->parameter, syntax->parameter_end, syntax->call_id,  syntax->arguments};
    for (size_t i = 0; i < LKS_COUNT(markers); i++)
        mark(tokenizer, markers[i], texts[style][i] ? texts[style][i] : "");
    bool has_brackets = has_token(tokenizer, "[THINK]");
    const char *think = has_brackets ? "[THINK]" : "<think>",
               *think_end = has_brackets ? "[/THINK]" : "</think>";
    syntax->is_said_to_think = strstr(source, think) || strstr(source, think_end);
    if (syntax->is_said_to_think || has_token(tokenizer, think)) {
        mark(tokenizer, syntax->think, think);
        mark(tokenizer, syntax->think_end, think_end);
    }
}

void lks_append_unmarked(const lks_tokenizer *tokenizer, lks_buffer *out, const char *bytes, size_t size) {
    const char *end = bytes + size;
    for (const char *found; (found = memchr(bytes, LKS_MARK[0], (size_t)(end - bytes)));) {
        lks_buffer_append(out, bytes, (size_t)(found - bytes));
        bytes = found + 1;
        const char *spelling = spelling_at(bytes, (size_t)(end - bytes));
        if (spelling && lks_tokenizer_is_special(tokenizer, lks_tokenizer_find(tokenizer, spelling)))
            bytes += strlen(spelling);
    }
    lks_buffer_append(out, bytes, (size_t)(end - bytes));
}

bool lks_fill_lexicon(lks_lexicon *lexicon, const lks_tokenizer *tokenizer, uint32_t vocab) {
    for (int32_t token = 0; token < (int32_t)vocab; token++) {
        size_t size = 0;
        const char *bytes = lks_tokenizer_bytes(tokenizer, token, false, &size);
        if (lks_is_marker(tokenizer, token))
            lks_lexicon_add(lexicon, LKS_MARK, bytes, size);
        else if (lks_tokenizer_is_control(tokenizer, token) || memchr(bytes, LKS_MARK[0], size))
            lks_lexicon_add(lexicon, "", "", 0);
        else
            lks_lexicon_add(lexicon, "", bytes, size);
    }
    return lks_lexicon_finish(lexicon);
}

static bool ends_with(const lks_buffer *text, const char *ending) {
    size_t size = strlen(ending);
    return text->data && text->size >= size && memcmp(text->data + text->size - size, ending, size) == 0;
}

lks_thought lks_thought_after(const lks_syntax *syntax, const uint32_t *prompt, size_t n_prompt) {
    if (!syntax->think[0])
        return LKS_THOUGHT_OVER;
    lks_buffer tail = {0};
    for (size_t i = n_prompt > TAIL_TOKENS ? n_prompt - TAIL_TOKENS : 0, size = 0; i < n_prompt; i++) {
        const char *bytes = lks_tokenizer_bytes(syntax->tokenizer, (int32_t)prompt[i], false, &size);
        lks_buffer_puts(&tail, lks_is_marker(syntax->tokenizer, (int32_t)prompt[i]) ? LKS_MARK : "");
        lks_buffer_append(&tail, bytes, size);
    }
    while (tail.size > 0 && isspace((unsigned char)tail.data[tail.size - 1]))
        tail.size--;
    lks_thought thought = ends_with(&tail, syntax->think)       ? LKS_THOUGHT_BEGUN
                          : ends_with(&tail, syntax->think_end) ? LKS_THOUGHT_OVER
                                                                : LKS_THOUGHT_POSSIBLE;
    lks_buffer_free(&tail);
    return thought;
}
