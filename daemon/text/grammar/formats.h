/* daemon/text/grammar/formats.h: the string formats of JSON Schema, as regular expressions. */
#ifndef LKS_DAEMON_TEXT_GRAMMAR_FORMATS_H
#define LKS_DAEMON_TEXT_GRAMMAR_FORMATS_H

/* The pattern for a schema's `format`, which is empty if any text will do, or NULL. */
const char *lks_format_pattern(const char *format);

#endif
