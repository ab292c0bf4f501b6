/* Ids to bytes. Each token's bytes are worked out once, so streaming a token is a look-up. */
#include "daemon/text/tokenizer/parts.h"

/* Returns false if the spelling has a character outside the byte alphabet. */
static bool read_byte_alphabet(lks_slice spelling, lks_buffer *out) {
    for (size_t at = 0; at < spelling.size;) {
        int value = lks_char_to_byte(lks_char_next(spelling, &at));
        if (value < 0)
            return false;
        unsigned char byte = (unsigned char)value;
        lks_buffer_append(out, &byte, 1);
    }
    return true;
}

static void restore_spaces(lks_slice spelling, lks_slice marker, lks_buffer *out) {
    for (size_t at = 0; at < spelling.size;) {
        bool is_space =
            marker.size > 0 && lks_slice_starts(lks_slice_part(spelling, at, spelling.size), marker);
        lks_buffer_append(out, is_space ? " " : spelling.data + at, 1);
        at += is_space ? marker.size : 1;
    }
}

/* The result is the spelling itself, or lies in scratch. */
static lks_slice token_bytes(const lks_tokenizer *tokenizer, uint32_t id, lks_buffer *scratch) {
    const lks_decoding *decoding = &tokenizer->decoding;
    lks_slice spelling = lks_table_spelling(&tokenizer->table, id);
    uint32_t traits = lks_table_traits(&tokenizer->table, id);
    int fallback = decoding->byte_fallback ? lks_bpe_fallback_byte(spelling) : -1;
    lks_buffer_truncate(scratch, 0);
    if (traits & LKS_TRAIT_CONTROL)
        return spelling;
    if (fallback >= 0) {
        unsigned char byte = (unsigned char)fallback;
        lks_buffer_append(scratch, &byte, 1);
    } else if (!decoding->byte_level) {
        restore_spaces(spelling, lks_slice_of_buffer(&decoding->space_marker), scratch);
    } else if (!(traits & LKS_TRAIT_LEARNED) || !read_byte_alphabet(spelling, scratch)) {
        return spelling;
    }
    return lks_slice_of_buffer(scratch);
}

bool lks_tokenizer_prepare_decoding(lks_tokenizer *tokenizer, lks_error *err) {
    lks_buffer scratch = {0};
    bool ok = true;
    for (uint32_t id = 0; ok && id < tokenizer->table.count; id++) {
        lks_slice bytes = token_bytes(tokenizer, id, &scratch);
        ok = !scratch.failed && lks_string_list_add(&tokenizer->bytes, bytes.data, bytes.size);
    }
    lks_buffer_free(&scratch);
    return ok || lks_tokenizer_no_memory(err);
}

const char *lks_tokenizer_bytes(const lks_tokenizer *tokenizer, int32_t id, bool starts_text, size_t *size) {
    *size = 0;
    if (!lks_table_traits(&tokenizer->table, id))
        return "";
    const char *bytes = lks_string_list_get(&tokenizer->bytes, (uint32_t)id, size);
    size_t skipped = starts_text && tokenizer->decoding.strip_first_space && *size > 0 && bytes[0] == ' ';
    *size -= skipped;
    return bytes + skipped;
}

bool lks_tokenizer_decode(const lks_tokenizer *tokenizer, const int32_t *ids, size_t n_ids, bool keep_special,
                          lks_buffer *out) {
    bool starts_text = true;
    for (size_t i = 0; i < n_ids; i++) {
        if (!lks_table_traits(&tokenizer->table, ids[i]) ||
            (!keep_special && lks_tokenizer_is_special(tokenizer, ids[i])))
            continue;
        size_t size = 0;
        const char *bytes = lks_tokenizer_bytes(tokenizer, ids[i], starts_text, &size);
        lks_buffer_append(out, bytes, size);
        starts_text = false;
    }
    return !out->failed;
}
