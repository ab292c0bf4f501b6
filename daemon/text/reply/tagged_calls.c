/* Calls with a tag around each argument. Nothing within a value is escaped.
 *   <function=NAME> <parameter=NAME>\nVALUE\n</parameter> </function>
 *   <｜DSML｜invoke name="NAME"> <｜DSML｜parameter name="NAME" string="true">VALUE</｜DSML｜parameter> ...
 */
#include <string.h>

#include "daemon/text/reply/states.h"

static lks_reader_state read_between_parameters, read_value;

static bool is_xml(const lks_reader *reader) {
    return reader->form->syntax->style == LKS_CALLS_XML;
}

static bool start_tag(lks_reader *reader, const char *opening, lks_reader_state *state) {
    reader->scan.start = reader->at += strlen(opening);
    return lks_go_to(reader, state);
}

/* The rest of an opening tag, in `key`, with its name ended by NUL. Returns what follows the name. */
static const char *take_tag(lks_reader *reader) {
    const lks_buffer *tag = lks_shown(reader, reader->scan.start, reader->at++);
    lks_buffer_truncate(&reader->key, 0);
    if (!lks_buffer_append(&reader->key, tag->data, tag->size) || tag->size == 0)
        return "";
    char *quote = is_xml(reader) ? NULL : strchr(reader->key.data, '"');
    if (!quote)
        return "";
    *quote = '\0';
    reader->key.size = strlen(reader->key.data);
    return quote + 1;
}

static bool end_value(lks_reader *reader) {
    lks_arguments_end_value(&reader->arguments);
    return lks_go_to(reader, read_between_parameters);
}

/* A closing tag that should have begun a line is part of the value, unless more of the call follows it. */
static bool read_after_doubtful_tag(lks_reader *reader) {
    const lks_syntax *syntax = reader->form->syntax;
    lks_skip_bytes(reader, LKS_BLANKS);
    int found = lks_marker_here(reader, LKS_MARKERS(syntax->parameter, syntax->function_end, syntax->function,
                                                    syntax->calls_end, syntax->calls));
    if (found == LKS_UNDECIDED && (!reader->is_last || reader->is_cut))
        return false;
    if (found != LKS_NO_MARKER)
        return end_value(reader);
    lks_arguments_add(&reader->arguments, syntax->parameter_end, strlen(syntax->parameter_end));
    reader->at = reader->resume_at;
    return lks_go_to(reader, read_value);
}

static bool read_value(lks_reader *reader) {
    const char *ending = reader->form->syntax->parameter_end;
    const char *const *endings = LKS_MARKERS(ending, is_xml(reader) ? "\n</parameter>" : "");
    size_t start = reader->at;
    int found = lks_seek_marker(reader, endings);
    const lks_buffer *text = lks_shown(reader, start, reader->at);
    lks_arguments_add(&reader->arguments, text->data, text->size);
    if (found < 0)
        return false;
    bool is_doubtful = found == 0 && reader->has_own_lines && reader->marked.data[reader->at - 1] != '\n';
    reader->resume_at = reader->at += strlen(endings[found]);
    return is_doubtful ? lks_go_to(reader, read_after_doubtful_tag) : end_value(reader);
}

static bool read_json_value(lks_reader *reader) {
    if (!lks_scan_json(reader))
        return false;
    const lks_buffer *text = lks_shown(reader, reader->scan.start, reader->at);
    lks_arguments_add(&reader->arguments, text->data, text->size);
    return lks_go_to(reader, read_value);
}

/* Only in JSON that is sure to be well formed can a closing tag in a string be told from the real one. */
static bool read_start_of_value(lks_reader *reader) {
    const lks_arguments *arguments = &reader->arguments;
    bool is_json =
        is_xml(reader) ? !lks_is_written_as_text(arguments->types) : arguments->claim == LKS_SAID_JSON;
    int found = lks_marker_here(reader, LKS_MARKERS("\"", "[", "{"));
    reader->scan = (lks_json_scan){.start = reader->at};
    return found != LKS_UNDECIDED &&
           lks_go_to(reader,
                     found >= 0 && is_json && reader->form->is_constrained ? read_json_value : read_value);
}

/* One line end on either side of an XML value belongs to the tags. */
static bool read_before_value(lks_reader *reader) {
    int found = lks_marker_here(reader, LKS_MARKERS(is_xml(reader) ? "\n" : ""));
    reader->has_own_lines = found == 0;
    reader->at += reader->has_own_lines;
    return found != LKS_UNDECIDED && lks_go_to(reader, read_start_of_value);
}

static bool read_parameter_tag(lks_reader *reader) {
    if (lks_seek_marker(reader, LKS_MARKERS(">")) != 0)
        return false;
    const char *attributes = take_tag(reader);
    lks_value_claim claim = strstr(attributes, "true")    ? LKS_SAID_STRING
                            : strstr(attributes, "false") ? LKS_SAID_JSON
                                                          : LKS_SAID_NOTHING;
    lks_arguments_begin_value(&reader->arguments, reader->key.data, reader->key.size, claim);
    return lks_go_to(reader, read_before_value);
}

static bool read_between_parameters(lks_reader *reader) {
    const lks_syntax *syntax = reader->form->syntax;
    lks_skip_bytes(reader, LKS_BLANKS);
    int found = lks_marker_here(reader, LKS_MARKERS(syntax->parameter, syntax->function_end));
    if (found == 0)
        return start_tag(reader, syntax->parameter, read_parameter_tag);
    reader->at += found == 1 ? strlen(syntax->function_end) : 0;
    return found != LKS_UNDECIDED && (found == 1 ? lks_leave_call : lks_break_off_call)(reader);
}

static bool read_function_tag(lks_reader *reader) {
    int found = lks_seek_marker(reader, LKS_MARKERS(">", "\n"));
    if (found != 0)
        return found == 1 && lks_leave_call(reader);
    take_tag(reader);
    return reader->key.size > 0 && lks_open_call(reader, reader->key.data, reader->key.size)
               ? lks_go_to(reader, read_between_parameters)
               : lks_leave_call(reader);
}

bool lks_read_tagged_call(lks_reader *reader) {
    return start_tag(reader, reader->form->syntax->function, read_function_tag);
}
