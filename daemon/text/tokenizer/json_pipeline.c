/* The components of a tokenizer.json: normalizer, pre_tokenizer, decoder and post_processor. */
#include "daemon/text/tokenizer/json.h"

typedef struct {
    lks_tokenizer *tokenizer;
    bool has_template, fused;
    lks_error *err;
} loader;

typedef struct {
    const char *type;
    bool (*load)(loader *load, const json_t *part); /* NULL if it changes no id */
} reader;

typedef struct {
    const char *name, *sequence_key;
    const reader *readers;
    size_t n_readers;
} component;

static bool unsupported(loader *load, const char *what, lks_slice name) {
    return lks_fail(load->err, LKS_EUNSUPPORTED, "the %s \"%.*s\" is not supported", what, LKS_QUOTED(name));
}

static lks_slice pattern_of(const json_t *part, bool *is_regex) {
    const json_t *pattern = json_object_get(part, "pattern");
    *is_regex = json_object_get(pattern, "Regex") != NULL;
    return lks_json_member_text(pattern, *is_regex ? "Regex" : "String");
}

/* ---- Normalizers ---- */

static bool load_normal_form(loader *load, const json_t *part) {
    const char *type = lks_json_member_text(part, "type").data;
    return lks_steps_normal_form(&load->tokenizer->normalizer, strchr(type, 'K'), strchr(type, 'C'),
                                 load->err);
}

static bool load_prepend(loader *load, const json_t *part) {
    return lks_steps_prepend(&load->tokenizer->normalizer, lks_json_member_text(part, "prepend"), false,
                             false, load->err);
}

static bool load_replace(loader *load, const json_t *part) {
    bool is_regex = false;
    lks_slice pattern = pattern_of(part, &is_regex);
    return lks_steps_replace(&load->tokenizer->normalizer, pattern, is_regex,
                             lks_json_member_text(part, "content"), load->err);
}

/* ---- Pre-tokenizers ---- */

static bool load_split(loader *load, const json_t *part) {
    static const char *const behaviors[] = {
        [LKS_SPLIT_ISOLATED] = "Isolated",        [LKS_SPLIT_REMOVED] = "Removed",
        [LKS_SPLIT_CONTIGUOUS] = "Contiguous",    [LKS_SPLIT_WITH_PREVIOUS] = "MergedWithPrevious",
        [LKS_SPLIT_WITH_NEXT] = "MergedWithNext",
    };
    bool is_regex = false;
    lks_slice pattern = pattern_of(part, &is_regex), behavior = lks_json_member_text(part, "behavior");
    for (size_t i = 0; i < LKS_COUNT(behaviors); i++)
        if (lks_slice_is(behavior, behaviors[i]))
            return lks_steps_split(&load->tokenizer->pre_tokenizer, pattern, is_regex, (lks_split_behavior)i,
                                   lks_json_member_flag(part, "invert", false), load->err);
    return unsupported(load, "split behavior", behavior);
}

static bool load_byte_level(loader *load, const json_t *part) {
    return lks_steps_byte_level(&load->tokenizer->pre_tokenizer,
                                lks_json_member_flag(part, "add_prefix_space", true),
                                lks_json_member_flag(part, "use_regex", true), load->err);
}

static bool load_digits(loader *load, const json_t *part) {
    return lks_steps_digits(&load->tokenizer->pre_tokenizer,
                            lks_json_member_flag(part, "individual_digits", false), load->err);
}

/* Older files have only add_prefix_space. */
static lks_slice prepend_scheme(const json_t *part) {
    lks_slice scheme = lks_json_member_text(part, "prepend_scheme");
    if (!lks_json_member_flag(part, "add_prefix_space", true))
        return lks_slice_of("never");
    return scheme.size > 0 ? scheme : lks_slice_of("always");
}

static bool load_metaspace(loader *load, const json_t *part) {
    lks_steps *steps = &load->tokenizer->pre_tokenizer;
    lks_slice marker = lks_json_member_text(part, "replacement"), scheme = prepend_scheme(part);
    bool never = lks_slice_is(scheme, "never"), first = lks_slice_is(scheme, "first");
    if (!never && !first && !lks_slice_is(scheme, "always"))
        return unsupported(load, "prepend_scheme", scheme);
    if (marker.size == 0)
        return lks_fail(load->err, LKS_EFORMAT, "Metaspace has no replacement");
    return lks_steps_replace(steps, lks_slice_of(" "), false, marker, load->err) &&
           (never || lks_steps_prepend(steps, marker, true, first, load->err)) &&
           (!lks_json_member_flag(part, "split", true) ||
            lks_steps_split(steps, marker, false, LKS_SPLIT_WITH_NEXT, false, load->err));
}

/* ---- Decoders. Only those that can be streamed: a token's bytes may not depend on its neighbours. ---- */

static bool set_space_marker(loader *load, lks_slice marker) {
    lks_buffer *stored = &load->tokenizer->decoding.space_marker;
    if (stored->size > 0)
        return unsupported(load, "decoder's second replacement", marker);
    return lks_buffer_append(stored, marker.data, marker.size) || lks_tokenizer_no_memory(load->err);
}

static bool decode_byte_level(loader *load, const json_t *part) {
    (void)part;
    load->tokenizer->decoding.byte_level = true;
    load->fused = true;
    return true;
}

static bool decode_byte_fallback(loader *load, const json_t *part) {
    (void)part;
    load->tokenizer->decoding.byte_fallback = true;
    return true;
}

static bool decode_fuse(loader *load, const json_t *part) {
    (void)part;
    load->fused = true;
    return true;
}

static bool decode_metaspace(loader *load, const json_t *part) {
    load->tokenizer->decoding.strip_first_space = !lks_slice_is(prepend_scheme(part), "never");
    return set_space_marker(load, lks_json_member_text(part, "replacement"));
}

static bool decode_replace(loader *load, const json_t *part) {
    bool is_regex = false;
    lks_slice pattern = pattern_of(part, &is_regex);
    if (is_regex || !lks_slice_is(lks_json_member_text(part, "content"), " "))
        return unsupported(load, "decoder's replacement of", pattern);
    return set_space_marker(load, pattern);
}

static bool decode_strip(loader *load, const json_t *part) {
    int32_t start = lks_json_id(json_object_get(part, "start")),
            stop = lks_json_id(json_object_get(part, "stop"));
    if (!load->fused || start > 1 || stop > 0 || !lks_slice_is(lks_json_member_text(part, "content"), " "))
        return lks_fail(load->err, LKS_EUNSUPPORTED,
                        "the decoder \"Strip\" is supported only for one leading space, after Fuse");
    load->tokenizer->decoding.strip_first_space = start == 1;
    return true;
}

/* Without a decoder, undo what the other components do. */
static bool infer_decoder(loader *load) {
    lks_tokenizer *tokenizer = load->tokenizer;
    const lks_steps *lists[] = {&tokenizer->normalizer, &tokenizer->pre_tokenizer};
    bool prepends = false;
    for (size_t i = 0; i < LKS_COUNT(lists); i++) {
        for (size_t j = 0; j < lists[i]->count; j++) {
            tokenizer->decoding.byte_level |= lists[i]->steps[j].kind == LKS_STEP_SPELL_BYTES;
            prepends |= lists[i]->steps[j].kind == LKS_STEP_PREPEND;
        }
    }
    tokenizer->decoding.byte_fallback = tokenizer->bpe.byte_fallback;
    tokenizer->decoding.strip_first_space = prepends;
    return set_space_marker(load, lks_slice_of(LKS_SPACE_MARKER));
}

/* ---- Post-processors ---- */

static bool load_template_token(loader *load, const json_t *part, lks_slice name, lks_buffer *side) {
    const json_t *ids =
        json_object_get(json_object_get(json_object_get(part, "special_tokens"), name.data), "ids");
    bool known = json_is_array(ids);
    for (size_t i = 0; known && i < json_array_size(ids); i++) {
        int32_t id = lks_json_id(json_array_get(ids, i));
        known = lks_table_traits(&load->tokenizer->table, id) != 0;
        lks_id_list_add(side, id);
    }
    return known ||
           lks_fail(load->err, LKS_EFORMAT, "the post-processor's token \"%.*s\" is not in the vocabulary",
                    LKS_QUOTED(name));
}

static bool load_template(loader *load, const json_t *part) {
    const json_t *items = json_object_get(part, "single");
    size_t n_texts = 0;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *token = json_object_get(json_array_get(items, i), "SpecialToken");
        lks_buffer *side = n_texts == 0 ? &load->tokenizer->before : &load->tokenizer->after;
        if (!token)
            n_texts++;
        else if (!load_template_token(load, part, lks_json_member_text(token, "id"), side))
            return false;
    }
    if (n_texts != 1 || load->has_template)
        return lks_fail(load->err, LKS_EUNSUPPORTED,
                        "the post-processor must have one template that holds the text once");
    load->has_template = true;
    return true;
}

/* ---- Dispatch ---- */

static const reader normalizer_readers[] = {
    {"NFC", load_normal_form},  {"NFD", load_normal_form}, {"NFKC", load_normal_form},
    {"NFKD", load_normal_form}, {"Prepend", load_prepend}, {"Replace", load_replace},
};
static const reader pre_tokenizer_readers[] = {
    {"Split", load_split},
    {"ByteLevel", load_byte_level},
    {"Digits", load_digits},
    {"Metaspace", load_metaspace},
};
static const reader decoder_readers[] = {
    {"ByteLevel", decode_byte_level},
    {"ByteFallback", decode_byte_fallback},
    {"Fuse", decode_fuse},
    {"Metaspace", decode_metaspace},
    {"Replace", decode_replace},
    {"Strip", decode_strip},
};
static const reader processor_readers[] = {{"TemplateProcessing", load_template}, {"ByteLevel", NULL}};

static const component normalizer = {"normalizer", "normalizers", normalizer_readers,
                                     LKS_COUNT(normalizer_readers)};
static const component pre_tokenizer = {"pre-tokenizer", "pretokenizers", pre_tokenizer_readers,
                                        LKS_COUNT(pre_tokenizer_readers)};
static const component decoder = {"decoder", "decoders", decoder_readers, LKS_COUNT(decoder_readers)};
static const component processor = {"post-processor", "processors", processor_readers,
                                    LKS_COUNT(processor_readers)};

static bool is_absent(const json_t *part) {
    return !part || json_is_null(part);
}

/* jansson bounds the nesting, and so the recursion. */
static bool load_component(loader *load, const component *kind, const json_t *part) {
    if (is_absent(part))
        return true;
    lks_slice type = lks_json_member_text(part, "type");
    for (size_t i = 0; i < kind->n_readers; i++)
        if (lks_slice_is(type, kind->readers[i].type))
            return !kind->readers[i].load || kind->readers[i].load(load, part);
    if (!lks_slice_is(type, "Sequence"))
        return unsupported(load, kind->name, type);
    const json_t *parts = json_object_get(part, kind->sequence_key);
    if (!json_is_array(parts))
        return lks_fail(load->err, LKS_EFORMAT, "a Sequence has no list \"%s\"", kind->sequence_key);
    for (size_t i = 0; i < json_array_size(parts); i++)
        if (!load_component(load, kind, json_array_get(parts, i)))
            return false;
    return true;
}

bool lks_json_load_pipeline(lks_tokenizer *tokenizer, const json_t *root, lks_error *err) {
    loader load = {.tokenizer = tokenizer, .err = err};
    const json_t *decoding = json_object_get(root, "decoder");
    return load_component(&load, &normalizer, json_object_get(root, "normalizer")) &&
           load_component(&load, &pre_tokenizer, json_object_get(root, "pre_tokenizer")) &&
           (is_absent(decoding) ? infer_decoder(&load) : load_component(&load, &decoder, decoding));
}

bool lks_json_load_post_processor(lks_tokenizer *tokenizer, const json_t *root, bool *decides,
                                  lks_error *err) {
    loader load = {.tokenizer = tokenizer, .err = err};
    bool ok = load_component(&load, &processor, json_object_get(root, "post_processor"));
    *decides = load.has_template;
    return ok;
}
