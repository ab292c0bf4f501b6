/* daemon/text/jinja/lexer.h: cuts a template into tokens, with trim_blocks and lstrip_blocks on. */
#ifndef LKS_DAEMON_TEXT_JINJA_LEXER_H
#define LKS_DAEMON_TEXT_JINJA_LEXER_H

#include "daemon/text/jinja/value.h"

typedef enum {
    J_TOKEN_DATA, /* text between tags */
    J_TOKEN_PRINT_BEGIN,
    J_TOKEN_BLOCK_BEGIN,
    J_TOKEN_TAG_END,
    J_TOKEN_WORD, /* a name or keyword */
    J_TOKEN_SYMBOL,
    J_TOKEN_LITERAL,
    J_TOKEN_END,
} jtoken_kind;

typedef struct {
    jtoken_kind kind;
    int line;
    const jtext *spelling;
    jvalue value; /* of a literal */
} jtoken;

#define lks_j_syntax_error(c, ...) lks_j_fail(c, LKS_EFORMAT, __VA_ARGS__)

/* The last token is J_TOKEN_END. No token points into source. */
const jtoken *lks_j_lex(jcontext *c, const char *source, size_t size);

/* literals.c: reads the string or number at *offset and moves past it, or returns an absent value. */
jvalue lks_j_lex_literal(jcontext *c, const jtext *source, size_t *offset);
/* Reads digits of the base with single underscores between them. Returns how many there were. */
size_t lks_j_scan_digits(const jtext *source, size_t *offset, int base);
/* Reads a decimal number as far as Python's float() would, and says whether there was one. */
bool lks_j_scan_decimal(const jtext *source, size_t *offset);
/* The value of what a scan passed over. */
int64_t lks_j_digits_value(jcontext *c, const jtext *source, size_t from, size_t to, int base);
double lks_j_decimal_value(jcontext *c, const jtext *source, size_t from, size_t to);
/* 2, 8 or 16 if 0b, 0o or 0x is at the offset, or else 0. */
int lks_j_base_prefix(const jtext *source, size_t offset);

#endif
