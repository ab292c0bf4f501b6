#include "daemon/text/jinja/lexer.h"

#include <string.h>
#include <utf8proc.h>

#include "proto/utf8.h"

typedef struct {
    jcontext *c;
    const jtext *source;
    size_t at;
    jtoken *tokens;
    size_t count, capacity;
} lexer;

/* Drops a byte order mark and one final line break, and makes every line break "\n". */
static const jtext *normalise(jcontext *c, const char *source, size_t size) {
    char *bytes = lks_j_allocate(c, size, 1);
    size_t kept = 0;
    size_t step = 0;
    c->line = 1;
    for (size_t at = size >= 3 && memcmp(source, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0; at < size; at += step) {
        if (lks_utf8_next(source + at, size - at, &step) != LKS_UTF8_VALID)
            lks_j_syntax_error(c, "byte %zu is not valid UTF-8", at);
        if (source[at] == '\r' || source[at] == '\n') {
            step += source[at] == '\r' && at + 1 < size && source[at + 1] == '\n';
            bytes[kept++] = '\n';
            c->line++;
        } else {
            memcpy(bytes + kept, source + at, step);
            kept += step;
        }
    }
    c->line = 1;
    return lks_j_text(c, bytes, kept - (kept && bytes[kept - 1] == '\n'), false);
}

static void advance_to(lexer *l, size_t offset) {
    for (; l->at < offset; l->at++)
        l->c->line += l->source->bytes[l->at] == '\n';
}

static jtoken *emit(lexer *l, jtoken_kind kind, size_t end) {
    l->tokens = lks_j_grow(l->c, l->tokens, l->count, &l->capacity, sizeof(jtoken));
    jtoken *token = &l->tokens[l->count++];
    *token =
        (jtoken){.kind = kind, .line = l->c->line, .spelling = lks_j_substring(l->c, l->source, l->at, end)};
    advance_to(l, end);
    return token;
}

static bool spelled_at(const lexer *l, size_t offset, const char *word) {
    return offset + strlen(word) <= l->source->size &&
           memcmp(l->source->bytes + offset, word, strlen(word)) == 0;
}

/* The offset past "{{", "{%" or "{#" and its sign. */
static size_t past_opener(const lexer *l, size_t tag) {
    return tag + 2 + (spelled_at(l, tag + 2, "-") || spelled_at(l, tag + 2, "+"));
}

/* If the closer is at the offset, returns the offset past it and the space that it eats, or else 0. */
static size_t past_closer(const lexer *l, size_t offset, const char *closer) {
    bool is_block = closer[0] != '}';
    if (spelled_at(l, offset, closer))
        return offset + 2 + (is_block && spelled_at(l, offset + 2, "\n"));
    if (!spelled_at(l, offset + 1, closer))
        return 0;
    if (spelled_at(l, offset, "-"))
        return lks_j_skip_space(l->source, offset + 3);
    return is_block && spelled_at(l, offset, "+") ? offset + 3 : 0;
}

/* Emits the text up to a tag, less the space that the tag eats. */
static void emit_data(lexer *l, size_t tag) {
    size_t space = lks_j_skip_space_back(l->source, tag);
    size_t end = tag;
    if (spelled_at(l, tag + 2, "-")) {
        end = space;
    } else if (tag < l->source->size && !spelled_at(l, tag + 2, "+") && !spelled_at(l, tag, "{{")) {
        size_t line = tag;
        while (line > space && l->source->bytes[line - 1] != '\n')
            line--;
        if (line == 0 || l->source->bytes[line - 1] == '\n')
            end = line;
    }
    if (end > l->at)
        emit(l, J_TOKEN_DATA, end);
    advance_to(l, tag);
}

/* If the tag is a block that holds only this word, returns the offset of its closer, or else 0. */
static size_t bare_block(const lexer *l, size_t tag, const char *word) {
    if (!spelled_at(l, tag, "{%"))
        return 0;
    size_t at = lks_j_skip_space(l->source, past_opener(l, tag));
    if (!spelled_at(l, at, word))
        return 0;
    at = lks_j_skip_space(l->source, at + strlen(word));
    return past_closer(l, at, "%}") ? at : 0;
}

static void lex_raw(lexer *l, size_t closer) {
    /* Unlike other blocks, this one keeps the line break after it. */
    advance_to(l, spelled_at(l, closer, "%}") ? closer + 2 : past_closer(l, closer, "%}"));
    for (size_t tag = l->at; tag < l->source->size; tag++) {
        size_t end = bare_block(l, tag, "endraw");
        if (end) {
            emit_data(l, tag);
            advance_to(l, past_closer(l, end, "%}"));
            return;
        }
    }
    lks_j_syntax_error(l->c, "'raw' has no 'endraw'");
}

static void skip_comment(lexer *l) {
    for (size_t at = past_opener(l, l->at); at < l->source->size; at++) {
        size_t end = past_closer(l, at, "#}");
        if (end) {
            advance_to(l, end);
            return;
        }
    }
    lks_j_syntax_error(l->c, "a comment is not closed");
}

static size_t word_end(const lexer *l) {
    size_t end = l->at;
    for (size_t next = end; next < l->source->size; end = next) {
        int32_t code = lks_j_next_char(l->source, &next);
        utf8proc_category_t category = utf8proc_category(code);
        if (code != '_' && (category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_NL))
            break;
    }
    return end;
}

static size_t symbol_end(const lexer *l) {
    if (l->at + 2 <= l->source->size &&
        lks_j_text_among(&(jtext){.bytes = l->source->bytes + l->at, .size = 2}, "// ** == != <= >= "))
        return l->at + 2;
    size_t end = l->at;
    int32_t code = lks_j_next_char(l->source, &end);
    if (code <= 0 || code >= 0x80 || !strchr("+-*/%~[](){}<>=.:|,", code))
        lks_j_syntax_error(l->c, "unexpected character '%.*s'", (int)(end - l->at), l->source->bytes + l->at);
    return end;
}

static void lex_tag(lexer *l, jtoken_kind kind, const char *closer) {
    int first_line = emit(l, kind, past_opener(l, l->at))->line;
    int open_braces = 0; /* within a dict, "}}" does not end the tag */
    for (;;) {
        advance_to(l, lks_j_skip_space(l->source, l->at));
        if (l->at == l->source->size) {
            l->c->line = first_line;
            lks_j_syntax_error(l->c, "a tag has no '%s'", closer);
        }
        size_t end = open_braces > 0 ? 0 : past_closer(l, l->at, closer);
        if (end) {
            emit(l, J_TOKEN_TAG_END, end)->spelling = lks_j_text(l->c, closer, 2, false);
            return;
        }
        end = l->at;
        jvalue literal = lks_j_lex_literal(l->c, l->source, &end);
        if (literal.kind != J_ABSENT) {
            emit(l, J_TOKEN_LITERAL, end)->value = literal;
        } else if (word_end(l) > l->at) {
            emit(l, J_TOKEN_WORD, word_end(l));
        } else {
            open_braces += spelled_at(l, l->at, "{") - spelled_at(l, l->at, "}");
            emit(l, J_TOKEN_SYMBOL, symbol_end(l));
        }
    }
}

static size_t next_tag(const lexer *l) {
    size_t at = l->at;
    while (at < l->source->size && !spelled_at(l, at, "{{") && !spelled_at(l, at, "{%") &&
           !spelled_at(l, at, "{#"))
        at++;
    return at;
}

const jtoken *lks_j_lex(jcontext *c, const char *source, size_t size) {
    lexer l = {.c = c, .source = normalise(c, source, size)};
    for (emit_data(&l, next_tag(&l)); l.at < l.source->size; emit_data(&l, next_tag(&l))) {
        size_t raw = bare_block(&l, l.at, "raw");
        if (raw)
            lex_raw(&l, raw);
        else if (spelled_at(&l, l.at, "{#"))
            skip_comment(&l);
        else if (spelled_at(&l, l.at, "{{"))
            lex_tag(&l, J_TOKEN_PRINT_BEGIN, "}}");
        else
            lex_tag(&l, J_TOKEN_BLOCK_BEGIN, "%}");
    }
    emit(&l, J_TOKEN_END, l.at);
    return l.tokens;
}
