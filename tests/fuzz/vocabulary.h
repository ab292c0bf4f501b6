/* tests/fuzz/vocabulary.h: a fixed tokenizer for the targets that need one, and a trial of any other. */
#ifndef LKS_TESTS_FUZZ_VOCABULARY_H
#define LKS_TESTS_FUZZ_VOCABULARY_H

#include "daemon/text/tokenizer/tokenizer.h"
#include "tests/fuzz/fuzz.h"

/* In the byte vocabulary, ids below this are the bytes themselves. */
#define END_TOKEN 256

/* Every byte, a few words and, if asked, the markers of reasoning and calls. The caller frees it. */
lks_vocabulary byte_vocabulary(bool has_markers);
/* Of that vocabulary. It lasts for ever. */
const lks_tokenizer *byte_tokenizer(bool has_markers);

/* If the vocabulary opens, encodes the text and a sample of its own in every way, and decodes them. */
void try_tokenizer(const lks_vocabulary *vocabulary, span text);

#endif
