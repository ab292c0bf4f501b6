/* Calls whose arguments are a JSON object. The same states read the object around them, which has the name.
 * They forgive what models get wrong: commas, braces, and quotes, line ends and escapes within strings. */
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "daemon/text/reply/states.h"

#define MOST_LOOKAHEAD 64
#define ESCAPE_BYTES 6 /* \uXXXX */

static lks_reader_state read_member;

static char here(const lks_reader *reader) {
    return reader->marked.data[reader->at];
}

/* ---- Skipping a value ---- */

static bool start_scan(lks_reader *reader, lks_reader_state *state) {
    reader->scan = (lks_json_scan){.start = reader->at};
    return lks_go_to(reader, state);
}

bool lks_scan_json(lks_reader *reader) {
    lks_json_scan *scan = &reader->scan;
    for (; reader->at < reader->marked.size; reader->at++) {
        const char byte = here(reader);
        int ending = scan->in_string ? LKS_NO_MARKER
                                     : lks_marker_here(reader, LKS_MARKERS(reader->form->syntax->calls_end));
        if (ending != LKS_NO_MARKER)
            return ending == 0;
        if (scan->in_string && byte == '\\') {
            if (reader->at + 1 == reader->marked.size)
                return false;
            reader->at++;
        } else if (byte == '"' || (!scan->in_string && scan->depth > 0 && (byte == '}' || byte == ']'))) {
            scan->in_string ^= byte == '"';
            scan->depth -= byte != '"';
            if (!scan->in_string && scan->depth == 0) {
                reader->at++;
                return true;
            }
        } else if (!scan->in_string && (byte == '{' || byte == '[')) {
            scan->depth++;
        } else if (!scan->in_string && scan->depth == 0 && (byte == ',' || byte == '}' || byte == '\n')) {
            return true;
        }
    }
    return false;
}

static json_t *parse_scanned(lks_reader *reader) {
    const lks_buffer *text = lks_shown(reader, reader->scan.start, reader->at);
    return lks_parse_json(text->data, text->size, NULL);
}

/* ---- The arguments ---- */

static long hex_escape(const char *text) {
    char digits[5] = "";
    if (text[0] != '\\' || text[1] != 'u' || strspn(text + 2, "0123456789abcdefABCDEF") < 4)
        return -1;
    return strtol(memcpy(digits, text + 2, 4), NULL, 16);
}

/* Whether the bytes so far, which end in NUL, are the start of \uXXXX and no more. */
static bool may_become_hex_escape(const lks_reader *reader, size_t at) {
    size_t left = reader->marked.size - at;
    const char *text = reader->marked.data + at;
    return !reader->is_last && left < ESCAPE_BYTES && strncmp(text, "\\u", left < 2 ? left : 2) == 0 &&
           (left <= 2 || strspn(text + 2, "0123456789abcdefABCDEF") == left - 2);
}

static bool take_escape(lks_reader *reader) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *text = reader->marked.data + reader->at, *letter = text[1] ? strchr(letters, text[1]) : NULL;
    long code = hex_escape(text);
    bool is_high = code >= 0xD800 && code < 0xDC00;
    if (may_become_hex_escape(reader, reader->at + (is_high ? ESCAPE_BYTES : 0)))
        return false;
    long low = is_high ? hex_escape(text + ESCAPE_BYTES) : -1;
    reader->at += code >= 0 ? ESCAPE_BYTES : letter ? 2 : 1;
    if (low >= 0xDC00 && low < 0xE000) {
        code = 0x10000 + (code - 0xD800) * 0x400 + low - 0xDC00;
        reader->at += ESCAPE_BYTES;
    }
    code = code < 0                          ? (letter ? meanings[letter - letters] : '\\')
           : code >= 0xD800 && code < 0xE000 ? 0xFFFD
                                             : code;
    uint8_t bytes[4];
    lks_arguments_add(&reader->arguments, (const char *)bytes,
                      (size_t)utf8proc_encode_char((int32_t)code, bytes));
    return true;
}

/* 1 if the quote at `at` ends its string, 0 if the model forgot to escape it, or LKS_UNDECIDED. */
static int ends_string(lks_reader *reader) {
    const size_t quote = reader->at++;
    const char *after = reader->marked.data + reader->at;
    size_t n_blanks = 0;
    while (n_blanks < MOST_LOOKAHEAD && after[n_blanks] && strchr(LKS_BLANKS, after[n_blanks]))
        n_blanks++;
    reader->at += n_blanks;
    const char *next_key = memchr(after, '\n', n_blanks) ? "\"" : "";
    int found = lks_marker_here(reader, LKS_MARKERS(",", "}", next_key, reader->form->syntax->calls_end));
    reader->at = quote;
    if (found == LKS_UNDECIDED && !reader->is_last)
        return found;
    return found != LKS_NO_MARKER || n_blanks == MOST_LOOKAHEAD;
}

static bool read_string(lks_reader *reader) {
    size_t start = reader->at;
    int found = lks_seek_marker(reader, LKS_MARKERS("\"", "\\"));
    const lks_buffer *text = lks_shown(reader, start, reader->at);
    lks_arguments_add(&reader->arguments, text->data, text->size);
    if (found != 0)
        return found == 1 && take_escape(reader);
    int ends = ends_string(reader);
    if (ends == LKS_UNDECIDED || (reader->is_cut && reader->at + 1 == reader->marked.size))
        return false;
    reader->at++;
    if (!ends) {
        lks_arguments_add(&reader->arguments, "\"", 1);
        return true;
    }
    lks_arguments_end_value(&reader->arguments);
    return lks_go_to(reader, read_member);
}

/* The end of a reply can end a number or a constant, but not a list or an object. */
static bool read_other_value(lks_reader *reader) {
    const bool has_ended = lks_scan_json(reader);
    if (reader->is_cut || (!has_ended && !reader->is_last))
        return false;
    if (reader->scan.depth > 0 || reader->scan.in_string)
        return has_ended && lks_leave_call(reader);
    const lks_buffer *text = lks_shown(reader, reader->scan.start, reader->at);
    lks_arguments_add(&reader->arguments, text->data, text->size);
    lks_arguments_end_value(&reader->arguments);
    return lks_go_to(reader, read_member);
}

/* ---- The object around them ---- */

static bool key_is(const lks_reader *reader, const char *key) {
    return reader->key.size > 0 && strcmp(reader->key.data, key) == 0;
}

static bool key_is_arguments(const lks_reader *reader) {
    return key_is(reader, "arguments") || key_is(reader, "parameters") || key_is(reader, "args");
}

/* Some models write the object as a string, as OpenAI's API does. */
static bool take_quoted_arguments(lks_reader *reader, const json_t *quoted) {
    json_t *object = lks_parse_json(lks_text_of(quoted), json_string_length(quoted), NULL);
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
        const char *name = json_object_iter_key(at);
        char *value = json_dumps(json_object_iter_value(at), JSON_ENCODE_ANY);
        lks_arguments_begin_value(&reader->arguments, name, strlen(name), LKS_SAID_JSON);
        lks_arguments_add(&reader->arguments, value, value ? strlen(value) : 0);
        lks_arguments_end_value(&reader->arguments);
        reader->key.failed |= !value;
        free(value);
    }
    bool is_sound = json_is_object(object) || json_is_null(quoted) || lks_is_text(quoted, "");
    json_decref(object);
    return is_sound;
}

static bool after_arguments(lks_reader *reader) {
    reader->is_in_arguments = false;
    if (reader->resume_at > reader->at)
        reader->at = reader->resume_at;
    return reader->has_envelope ? lks_go_to(reader, read_member) : lks_leave_call(reader);
}

static bool read_value(lks_reader *reader);

/* Goes back for the name, and then for the arguments if they have begun. */
static bool open_named_call(lks_reader *reader) {
    reader->resume_at = reader->at;
    reader->scan = (lks_json_scan){.start = reader->at = reader->name_at};
    lks_scan_json(reader);
    json_t *name = parse_scanned(reader);
    bool is_open = lks_open_call(reader, lks_text_of(name), json_string_length(name));
    json_decref(name);
    reader->at = is_open && reader->arguments_at ? reader->arguments_at : reader->resume_at;
    if (!is_open || !reader->arguments_at)
        return is_open ? lks_go_to(reader, read_member) : lks_leave_call(reader);
    lks_buffer_truncate(&reader->key, 0);
    lks_buffer_puts(&reader->key, "arguments");
    return lks_go_to(reader, read_value);
}

static bool scanned_a_tool(lks_reader *reader) {
    json_t *name = parse_scanned(reader);
    bool is_tool = json_object_get(reader->form->tools, lks_text_of(name)) != NULL;
    json_decref(name);
    return is_tool;
}

/* Without a marker, it takes arguments as well as a name to make a call. */
static bool read_envelope_value(lks_reader *reader) {
    const bool is_arguments = reader->arguments.call && key_is_arguments(reader);
    if (!lks_scan_json(reader) && !(is_arguments && reader->is_last && !reader->is_cut))
        return false;
    if (!reader->arguments.call && key_is(reader, "name")) {
        reader->name_at = reader->scan.start;
        if (reader->is_announced || reader->arguments_at)
            return open_named_call(reader);
        return scanned_a_tool(reader) ? lks_go_to(reader, read_member) : lks_leave_call(reader);
    }
    if (!is_arguments)
        return lks_go_to(reader, read_member);
    json_t *value = parse_scanned(reader);
    bool is_sound = take_quoted_arguments(reader, value);
    json_decref(value);
    reader->at = is_sound ? reader->at : reader->scan.start;
    return is_sound ? after_arguments(reader) : lks_break_off_call(reader);
}

/* Some models put the arguments beside the name. */
static bool is_stray_argument(const lks_reader *reader) {
    return reader->arguments.call && !key_is_arguments(reader) && !key_is(reader, "id") &&
           !key_is(reader, "type") && !key_is(reader, "name");
}

/* ---- Members of either ---- */

static bool read_value(lks_reader *reader) {
    if (!lks_skip_bytes(reader, LKS_BLANKS))
        return false;
    if (!reader->arguments.call && key_is_arguments(reader)) {
        reader->arguments_at = reader->at;
        if (reader->name_at)
            return open_named_call(reader);
    }
    if (reader->is_in_arguments || is_stray_argument(reader)) {
        bool is_string = here(reader) == '"';
        lks_arguments_begin_value(&reader->arguments, reader->key.data, reader->key.size,
                                  is_string ? LKS_SAID_STRING : LKS_SAID_JSON);
        reader->at += is_string;
        return start_scan(reader, is_string ? read_string : read_other_value);
    }
    reader->is_in_arguments = reader->arguments.call && key_is_arguments(reader) && here(reader) == '{';
    reader->at += reader->is_in_arguments;
    return start_scan(reader, reader->is_in_arguments ? read_member : read_envelope_value);
}

static bool read_colon(lks_reader *reader) {
    if (!lks_skip_bytes(reader, LKS_BLANKS))
        return false;
    if (here(reader) != ':')
        return reader->is_in_arguments ? lks_break_off_call(reader) : lks_leave_call(reader);
    reader->at++;
    return lks_go_to(reader, read_value);
}

static bool read_key(lks_reader *reader) {
    if (!lks_scan_json(reader))
        return false;
    json_t *key = parse_scanned(reader);
    lks_buffer_truncate(&reader->key, 0);
    lks_buffer_append(&reader->key, lks_text_of(key), json_string_length(key));
    json_decref(key);
    /* Without a marker, this may as well be an answer in JSON, which should not be kept waiting. */
    bool is_call = reader->is_announced || reader->arguments.call || key_is(reader, "name") ||
                   key_is(reader, "type") || key_is_arguments(reader);
    return is_call ? lks_go_to(reader, read_colon) : lks_leave_call(reader);
}

static bool read_member(lks_reader *reader) {
    if (!lks_skip_bytes(reader, LKS_BLANKS ","))
        return false;
    if (here(reader) == '"')
        return start_scan(reader, read_key);
    if (here(reader) != '}')
        return reader->is_in_arguments ? lks_break_off_call(reader) : lks_leave_call(reader);
    reader->at++;
    return reader->is_in_arguments ? after_arguments(reader) : lks_leave_call(reader);
}

static bool enter_object(lks_reader *reader, bool is_envelope) {
    reader->at++;
    reader->has_envelope = is_envelope, reader->is_in_arguments = !is_envelope;
    reader->name_at = reader->arguments_at = reader->resume_at = 0;
    return lks_go_to(reader, read_member);
}

bool lks_read_json_call(lks_reader *reader) {
    return enter_object(reader, true);
}

/* ---- NAME[CALL_ID]id[ARGS]{...} ---- */

static bool read_until_arguments(lks_reader *reader) {
    return lks_seek_marker(reader, LKS_MARKERS("{")) == 0 && enter_object(reader, false);
}

static bool read_bare_name(lks_reader *reader) {
    const lks_syntax *syntax = reader->form->syntax;
    int found = lks_seek_marker(reader, LKS_MARKERS(syntax->arguments, syntax->call_id, "{", " ", "\n"));
    if (found == LKS_UNDECIDED)
        return false;
    const lks_buffer *name = lks_shown(reader, reader->scan.start, reader->at);
    return found <= 2 && name->size > 0 && lks_open_call(reader, name->data, name->size)
               ? lks_go_to(reader, read_until_arguments)
               : lks_leave_call(reader);
}

bool lks_read_named_call(lks_reader *reader) {
    return start_scan(reader, read_bare_name);
}
