/* daemon/text/jinja/print.h: values as text. An escape is as trusted as the character that it stands for. */
#ifndef LKS_DAEMON_TEXT_JINJA_PRINT_H
#define LKS_DAEMON_TEXT_JINJA_PRINT_H

#include "daemon/text/jinja/value.h"

enum { J_ESCAPE_BYTES = 16 };
/* Returns what to write for a character, which it may put in scratch, or NULL to keep it. */
typedef const char *jescaper(int32_t code, char scratch[J_ESCAPE_BYTES]);

/* print.c */
void lks_j_write_value(jcontext *c, jvalue value); /* Python's str() */
void lks_j_write_repr(jcontext *c, jvalue value);
const jtext *lks_j_to_text(jcontext *c, jvalue value);
void lks_j_write_escaped(jcontext *c, const jtext *text, jescaper *escaper);
/* The escape, such as \n, for a character that is among the choices, or else NULL. */
const char *lks_j_short_escape(int32_t code, const char *choices, char scratch[J_ESCAPE_BYTES]);
/* \xe9, \u20ac or \U0001f600. */
const char *lks_j_hex_escape(int32_t code, char scratch[J_ESCAPE_BYTES]);
/* A string as it is, or that many spaces. */
const jtext *lks_j_indentation(jcontext *c, jvalue width);
/* Escapes for HTML what is not markup yet. */
jvalue lks_j_escape(jcontext *c, jvalue value);

/* format.c */
const jtext *lks_j_format_percent(jcontext *c, const jtext *format, jvalue operand);
const jtext *lks_j_format_braces(jcontext *c, const jtext *format, const jlist *positional,
                                 const jdict *named);

#endif
