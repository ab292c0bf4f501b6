/* daemon/text/jinja/text.h: immutable UTF-8 strings that know which of their bytes are untrusted.
 * A "size" or "offset" counts bytes and a "length" or "index" counts code points. */
#ifndef LKS_DAEMON_TEXT_JINJA_TEXT_H
#define LKS_DAEMON_TEXT_JINJA_TEXT_H

#include "daemon/text/jinja/context.h"

typedef struct jstore jstore;

typedef struct {
    const char *bytes; /* no NUL follows */
    const char *marks; /* for each byte 1 if untrusted, or NULL if `untrusted` holds for all */
    size_t size, length;
    bool untrusted;
    jstore *store; /* set if a concatenation made it, which may have left room on either side */
} jtext;

#define J_LITERAL(ascii)                                                                                     \
    { .bytes = (ascii), .size = sizeof(ascii) - 1, .length = sizeof(ascii) - 1 }
/* The arguments of "%.*s" in a message. */
#define J_SHOW(text) ((text)->size < 200 ? (int)(text)->size : 200), (text)->bytes
#define J_NOT_FOUND SIZE_MAX

/* bytes is valid UTF-8, and is borrowed. */
const jtext *lks_j_text(jcontext *c, const char *bytes, size_t size, bool untrusted);
const jtext *lks_j_substring(jcontext *c, const jtext *text, size_t from, size_t to);
/* Adding to one end of a string again and again takes linear time and memory in all. */
const jtext *lks_j_concatenate(jcontext *c, const jtext *left, const jtext *right);

bool lks_j_text_is(const jtext *text, const char *word);
/* words has a space after each word. */
bool lks_j_text_among(const jtext *text, const char *words);
int lks_j_text_compare(jcontext *c, const jtext *a, const jtext *b);
bool lks_j_untrusted_at(const jtext *text, size_t offset);
bool lks_j_any_untrusted(const jtext *text);

char lks_j_byte_at(const jtext *text, size_t offset); /* NUL past the end */
/* Returns the code point at *offset, and moves past it. */
int32_t lks_j_next_char(const jtext *text, size_t *offset);
size_t lks_j_previous_offset(const jtext *text, size_t offset);
size_t lks_j_offset_of(jcontext *c, const jtext *text, size_t index);
bool lks_j_is_space(int32_t code); /* as Python's str.isspace */
/* The offset where the white space that starts (or ends) at `offset` ends (or starts). */
size_t lks_j_skip_space(const jtext *text, size_t offset);
size_t lks_j_skip_space_back(const jtext *text, size_t offset);
/* The first (or last) place of needle within the offsets [from, to), or J_NOT_FOUND. */
size_t lks_j_find(jcontext *c, const jtext *text, size_t from, size_t to, const jtext *needle);
size_t lks_j_find_last(jcontext *c, const jtext *text, size_t from, size_t to, const jtext *needle);

/* These add to the output. To build a string, note c->output.size, write, and call lks_j_take. */
void lks_j_write_bytes(jcontext *c, const char *bytes, size_t size, bool untrusted);
void lks_j_write_word(jcontext *c, const char *word, bool untrusted);
void lks_j_write_char(jcontext *c, int32_t code, bool untrusted);
void lks_j_write_part(jcontext *c, const jtext *text, size_t from, size_t to);
void lks_j_write(jcontext *c, const jtext *text);
void lks_j_write_repeated(jcontext *c, const jtext *text, int64_t times);
/* Removes the output from `start` on, and returns it. */
const jtext *lks_j_take(jcontext *c, size_t start);

#endif
