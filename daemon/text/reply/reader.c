/* The states outside a call: reasoning, text, and the space between calls. */
#include <string.h>

#include "daemon/text/reply/states.h"

static lks_reader_state read_answer, read_text, read_between_calls;

/* ---- Looking at the bytes ---- */

static bool is_one_of(char byte, const char *bytes) {
    return byte != '\0' && strchr(bytes, byte);
}

int lks_marker_here(const lks_reader *reader, const char *const *markers) {
    const size_t left = reader->marked.size - reader->at;
    int found = left > 0 ? LKS_NO_MARKER : LKS_UNDECIDED;
    for (int i = 0; left > 0 && markers[i]; i++) {
        size_t size = markers[i][0] == reader->marked.data[reader->at] ? strlen(markers[i]) : 0;
        if (size == 0 || memcmp(reader->marked.data + reader->at, markers[i], size < left ? size : left) != 0)
            continue;
        if (size <= left)
            return i;
        found = reader->is_last && !reader->is_cut ? found : LKS_UNDECIDED;
    }
    return found;
}

int lks_seek_marker(lks_reader *reader, const char *const *markers) {
    int found;
    while ((found = lks_marker_here(reader, markers)) == LKS_NO_MARKER)
        if (!is_one_of(reader->marked.data[reader->at++], LKS_BLANKS))
            reader->solid = reader->at;
    return found;
}

bool lks_skip_bytes(lks_reader *reader, const char *skipped) {
    while (reader->at < reader->marked.size && is_one_of(reader->marked.data[reader->at], skipped))
        reader->at++;
    return reader->at < reader->marked.size;
}

const lks_buffer *lks_shown(lks_reader *reader, size_t start, size_t end) {
    lks_buffer_truncate(&reader->scratch, 0);
    if (end > start)
        lks_append_unmarked(reader->form->tokenizer, &reader->scratch, reader->marked.data + start,
                            end - start);
    return &reader->scratch;
}

/* ---- Making parts ---- */

static void add_text(lks_reader *reader, const char *bytes, size_t size, bool ends_text) {
    lks_buffer_truncate(&reader->released, 0);
    reader->released.failed |= !lks_output_push(&reader->output, bytes, size, ends_text, &reader->released);
    lks_reply_add_text(&reader->reply, LKS_PART_TEXT, reader->released.data, reader->released.size);
    reader->stopped_by = reader->output.stopped_by;
}

static void give_out(lks_reader *reader, size_t end) {
    if (end <= reader->from)
        return;
    const lks_buffer *shown = lks_shown(reader, reader->from, end);
    reader->from = end;
    if (reader->prose == LKS_PART_TEXT)
        add_text(reader, shown->data, shown->size, false);
    else
        lks_reply_add_text(&reader->reply, reader->prose, shown->data, shown->size);
}

static void drop(lks_reader *reader, const char *marker) {
    reader->from = reader->at += strlen(marker);
}

bool lks_open_call(lks_reader *reader, const char *name, size_t size) {
    if (!name || size == 0 || size > LKS_MOST_NAME_BYTES || strlen(name) != size)
        return false;
    const json_t *schema = json_object_get(reader->form->tools, name);
    if (!schema && !reader->is_announced)
        return false;
    add_text(reader, "", 0, true);
    reader->has_surplus_call = reader->form->takes_one_call && reader->reply.n_calls > 0;
    lks_part *call = reader->has_surplus_call ? NULL : lks_reply_add_part(&reader->reply, LKS_PART_CALL);
    if (!call)
        return false;
    lks_buffer_append(&call->name, name, size);
    lks_arguments_open(&reader->arguments, call, schema);
    reader->prose = LKS_PART_TEXT;
    return true;
}

bool lks_leave_call(lks_reader *reader) {
    if (!reader->arguments.call) {
        reader->solid = reader->at;
        return lks_go_to(reader, read_text);
    }
    lks_arguments_close(&reader->arguments);
    drop(reader, "");
    return lks_go_to(reader, read_between_calls);
}

bool lks_break_off_call(lks_reader *reader) {
    const lks_syntax *syntax = reader->form->syntax;
    int found = lks_marker_here(reader, LKS_MARKERS(syntax->calls_end, syntax->calls, syntax->function));
    if (found != LKS_NO_MARKER)
        return found >= 0 && lks_leave_call(reader);
    lks_arguments_abandon(&reader->arguments);
    drop(reader, "");
    return lks_go_to(reader, read_text);
}

/* ---- Text and calls ---- */

static bool follows_call(const lks_reader *reader) {
    const lks_part *last = lks_reply_last_part(&reader->reply);
    return last && last->kind == LKS_PART_CALL && reader->output.held.size == 0;
}

static bool begin_calls(lks_reader *reader, const char *marker) {
    /* NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): it takes a marker for the end of a list */
    reader->at += strlen(marker);
    reader->is_announced = marker[0] != '\0';
    return lks_go_to(reader, read_between_calls);
}

static bool read_after_calls(lks_reader *reader) {
    bool has_more = lks_skip_bytes(reader, LKS_BLANKS);
    drop(reader, "");
    return has_more && lks_go_to(reader, read_text);
}

static bool read_between_calls(lks_reader *reader) {
    const lks_syntax *syntax = reader->form->syntax;
    const bool is_mistral = syntax->arguments[0] != '\0', has_no_end = !syntax->calls_end[0];
    const bool is_after_call = follows_call(reader) && reader->from == reader->at;
    lks_skip_bytes(reader, LKS_BLANKS);
    if (is_after_call) {
        lks_skip_bytes(reader, is_mistral   ? LKS_BLANKS ",]}"
                               : has_no_end ? LKS_BLANKS ",;}"
                                            : LKS_BLANKS "}");
        drop(reader, "");
    }
    const char *const *markers =
        LKS_MARKERS("{", syntax->function, syntax->calls_end, syntax->calls, is_mistral ? "[" : "");
    int found = lks_marker_here(reader, markers);
    if (found == LKS_UNDECIDED ||
        (found == 4 && lks_marker_here(reader, LKS_MARKERS(syntax->calls)) == LKS_UNDECIDED))
        return false;
    if (found == 0 || found == 1)
        return lks_go_to(reader, found == 0 ? lks_read_json_call : lks_read_tagged_call);
    if (found == 2 && is_after_call) {
        drop(reader, syntax->calls_end);
        return lks_go_to(reader, read_after_calls);
    }
    if (found > 2)
        return begin_calls(reader, markers[found]);
    return is_mistral && !is_after_call ? lks_go_to(reader, lks_read_named_call) : lks_leave_call(reader);
}

/* White space is held back, because that before a call is not part of the text. */
static bool read_text(lks_reader *reader) {
    const lks_reply_form *form = reader->form;
    const char *calls = form->tools && !form->is_calls_or_text ? form->syntax->calls : "";
    int found = lks_seek_marker(reader, LKS_MARKERS(calls));
    give_out(reader, calls[0] ? reader->solid : reader->at);
    return found == 0 && begin_calls(reader, calls);
}

static bool read_answer(lks_reader *reader) {
    const lks_reply_form *form = reader->form;
    if (!form->tools)
        return lks_go_to(reader, read_text);
    lks_skip_bytes(reader, LKS_BLANKS);
    int found = lks_marker_here(
        reader, LKS_MARKERS(form->syntax->calls, form->syntax->style == LKS_CALLS_BARE ? "{" : ""));
    if (found >= 0)
        return begin_calls(reader, found == 0 ? form->syntax->calls : "");
    return found == LKS_NO_MARKER && lks_go_to(reader, read_text);
}

/* ---- Reasoning ---- */

static bool read_after_thought(lks_reader *reader) {
    bool has_more = lks_skip_bytes(reader, "\n");
    drop(reader, "");
    return has_more && lks_go_to(reader, read_answer);
}

/* A call within reasoning is only talk if the reasoning is then closed, so from there on it is held back. */
static bool read_thought(lks_reader *reader) {
    const lks_syntax *syntax = reader->form->syntax;
    bool may_call = reader->form->tools && !reader->call_in_thought;
    int found = lks_seek_marker(reader, LKS_MARKERS(syntax->think_end, may_call ? syntax->calls : ""));
    if (found == 0 || !reader->call_in_thought || reader->is_cut)
        give_out(reader, reader->solid);
    if (found == 0) {
        drop(reader, syntax->think_end);
        reader->prose = LKS_PART_TEXT;
        return lks_go_to(reader, read_after_thought);
    }
    if (found == 1) {
        reader->call_in_thought = reader->at + 1;
        return true;
    }
    if (!reader->is_last || reader->is_cut || !reader->call_in_thought)
        return false;
    reader->solid = reader->from;
    reader->at = reader->call_in_thought - 1;
    return begin_calls(reader, syntax->calls);
}

static bool read_before_thought(lks_reader *reader) {
    bool has_more = lks_skip_bytes(reader, "\n");
    drop(reader, "");
    return has_more && lks_go_to(reader, read_thought);
}

static bool read_start(lks_reader *reader) {
    const char *think = reader->form->syntax->think;
    lks_skip_bytes(reader, LKS_BLANKS);
    int found = lks_marker_here(reader, LKS_MARKERS(think));
    if (found == LKS_UNDECIDED)
        return false;
    if (found == 0) {
        drop(reader, think);
        reader->prose = LKS_PART_REASONING;
    }
    reader->at = reader->from;
    return lks_go_to(reader, reader->prose == LKS_PART_REASONING ? read_before_thought : read_answer);
}

/* ---- The reader ---- */

bool lks_reader_init(lks_reader *reader, const lks_reply_form *form) {
    bool may_think = form->syntax && form->thought != LKS_THOUGHT_OVER;
    *reader = (lks_reader){.form = form,
                           .state = may_think ? read_start : read_answer,
                           .prose = may_think && form->thought == LKS_THOUGHT_BEGUN ? LKS_PART_REASONING
                                                                                    : LKS_PART_TEXT};
    reader->arguments.is_constrained = form->is_constrained;
    return lks_output_init(&reader->output, &form->stops);
}

static bool is_sound(const lks_reader *reader) {
    return !reader->partial.failed && !reader->marked.failed && !reader->scratch.failed &&
           !reader->released.failed && !reader->key.failed && !lks_reply_has_failed(&reader->reply);
}

static bool run(lks_reader *reader) {
    while (!(reader->reply.is_over = reader->stopped_by || reader->has_surplus_call) && is_sound(reader) &&
           reader->state(reader))
        continue;
    reader->reply.is_over |= reader->stopped_by != NULL;
    return is_sound(reader);
}

static void settle_characters(lks_reader *reader, bool is_last) {
    lks_buffer *partial = &reader->partial;
    if (partial->size > 0)
        lks_buffer_consume(partial, lks_utf8_repair(&reader->marked, partial->data, partial->size, is_last));
}

bool lks_reader_take(lks_reader *reader, uint32_t token) {
    const lks_reply_form *form = reader->form;
    bool is_marker = form->syntax && lks_is_marker(form->tokenizer, (int32_t)token);
    if (reader->reply.is_over || (!is_marker && lks_tokenizer_is_special(form->tokenizer, (int32_t)token)))
        return true;
    size_t size = 0;
    const char *bytes =
        lks_tokenizer_bytes(form->tokenizer, (int32_t)token, form->starts_text && !reader->has_bytes, &size);
    reader->has_bytes = true;
    if (is_marker) {
        settle_characters(reader, true);
        lks_buffer_puts(&reader->marked, LKS_MARK);
    }
    lks_buffer_append(is_marker ? &reader->marked : &reader->partial, bytes, size);
    settle_characters(reader, false);
    return run(reader);
}

bool lks_reader_finish(lks_reader *reader, bool is_cut) {
    if (reader->reply.is_over)
        return true;
    settle_characters(reader, true);
    reader->is_last = true, reader->is_cut = is_cut;
    if (!run(reader) || reader->reply.is_over)
        return is_sound(reader);
    bool is_after_thought = reader->state == read_thought && reader->at == reader->marked.size;
    bool is_in_markup =
        follows_call(reader) || (reader->state != read_text && (reader->is_announced || reader->name_at));
    if (reader->arguments.call && !is_cut)
        lks_arguments_close(&reader->arguments);
    else if (!reader->arguments.call && !is_after_thought && !(is_cut && is_in_markup))
        give_out(reader, reader->marked.size);
    add_text(reader, "", 0, true);
    reader->reply.is_over = true;
    return is_sound(reader);
}

void lks_reader_free(lks_reader *reader) {
    lks_buffer *buffers[] = {&reader->partial, &reader->marked, &reader->scratch, &reader->released,
                             &reader->key};
    for (size_t i = 0; i < LKS_COUNT(buffers); i++)
        lks_buffer_free(buffers[i]);
    lks_arguments_free(&reader->arguments);
    lks_output_free(&reader->output);
    lks_reply_free(&reader->reply);
}
