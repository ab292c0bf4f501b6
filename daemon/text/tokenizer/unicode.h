/* daemon/text/tokenizer/unicode.h: characters, normal forms and GPT-2's byte alphabet. Except for
 * lks_valid_prefix, text is valid UTF-8 and offsets are at character boundaries. */
#ifndef LKS_DAEMON_TEXT_TOKENIZER_UNICODE_H
#define LKS_DAEMON_TEXT_TOKENIZER_UNICODE_H

#include "daemon/text/tokenizer/table.h"

/* Text, and for each byte whether it is untrusted (1) or not (0). NULL marks trust every byte. */
typedef struct {
    lks_slice text;
    const char *marks;
} lks_marked;

/* Where a rewritten lks_marked goes. Its marks are written only if the original has any. */
typedef struct {
    lks_buffer text, marks;
} lks_marked_buffer;

lks_marked lks_marked_part(lks_marked whole, size_t start, size_t end);
bool lks_marked_is_untrusted(lks_marked piece);
void lks_marked_copy(lks_marked_buffer *out, lks_marked piece);
/* Appends text that stands for `origin`, and is untrusted if any byte of that is. */
void lks_marked_put(lks_marked_buffer *out, lks_slice text, lks_marked origin);
void lks_marked_buffer_free(lks_marked_buffer *buffer);

/* The number of bytes before the first that is not valid UTF-8. */
size_t lks_valid_prefix(lks_slice text);
/* Returns the character at *at, and moves *at past it. */
int32_t lks_char_next(lks_slice text, size_t *at);
/* Returns the character that ends at *at, and moves *at to its start. */
int32_t lks_char_previous(lks_slice text, size_t *at);
lks_slice lks_char_encode(int32_t code, char storage[4]);
bool lks_char_is_space(int32_t code);
bool lks_char_is_word(int32_t code);

/* Byte-level vocabularies spell each byte as one printable character, all below this code. */
#define LKS_BYTE_ALPHABET_END 0x144
int32_t lks_byte_to_char(unsigned char byte);
int lks_char_to_byte(int32_t code); /* -1 outside the alphabet */

/* Appends NFD, NFKD (compatible), NFC (composed) or NFKC (both). Returns false if memory ran out. */
bool lks_normal_form(lks_marked in, bool compatible, bool composed, lks_marked_buffer *out);

#endif
