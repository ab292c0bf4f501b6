#include <ctype.h>
#include <string.h>

#include "client/cli/commands.h"
#include "client/cli/io.h"
#include "client/cli/npy.h"
#include "client/cli/session.h"

#define MAX_QUOTED_BYTES 40

static bool parse_id(const char *word, size_t size, json_int_t *id) {
    *id = 0;
    for (size_t i = 0; i < size; i++)
        if (!isdigit((unsigned char)word[i]) || (*id = *id * 10 + (word[i] - '0')) > UINT32_MAX)
            return false;
    return true;
}

static bool parse_ids(const lks_buffer *text, const char *name, json_t *ids, lks_error *err) {
    if (memchr(text->data, '\0', text->size))
        return lks_fail(err, LKS_EFORMAT, "%s is not plain text: it holds NUL bytes (is it UTF-16?)", name);
    size_t line = 1;
    for (const char *at = text->data; *at;) {
        size_t size = strcspn(at, " \t\n\r\v\f");
        json_int_t id = 0;
        if (!parse_id(at, size, &id))
            return lks_fail(err, LKS_EFORMAT, "%s, line %zu: '%.*s' is not a token id", name, line,
                            (int)(size < MAX_QUOTED_BYTES ? size : MAX_QUOTED_BYTES), at);
        if (size > 0 && json_array_append_new(ids, json_integer(id)) != 0)
            return lks_out_of_memory(err);
        line += *at == '\n';
        at += size > 0 ? size : 1;
    }
    return json_array_size(ids) > 0 || lks_fail(err, LKS_EINVAL, "%s holds no token ids", name);
}

static bool read_ids(const char *path, json_t *sequence, lks_error *err) {
    lks_buffer text = {0};
    bool ok = lks_json_set(sequence, "ids", json_array(), err) && lks_read_input(path, &text, err);
    lks_drop_byte_order_mark(&text);
    ok = ok && parse_ids(&text, strcmp(path, "-") == 0 ? "standard input" : path,
                         json_object_get(sequence, "ids"), err);
    lks_buffer_free(&text);
    return ok;
}

/* A private daemon has these flags itself; one that was running gets them with the request. */
static bool choose_path(const lks_options *options, json_t *sequence, lks_error *err) {
    json_t *path = json_object();
    return lks_json_set(sequence, "path", path, err) &&
           (!options->chunk || lks_json_set(path, "chunk", json_integer(options->chunk), err)) &&
           (!options->threads || lks_json_set(path, "threads", json_integer(options->threads), err)) &&
           (!lks_options_given(options, "graphs") ||
            lks_json_set(path, "graphs", json_boolean(options->graphs), err));
}

bool lks_command_logits(const lks_options *options, lks_error *err) {
    json_t *sequence = json_object();
    lks_npy npy = {0};
    lks_session session = {0};
    bool ok =
        read_ids(options->ids, sequence, err) && (!options->connect || choose_path(options, sequence, err)) &&
        lks_npy_prepare(&npy, options->out, err) && lks_session_open(&session, options, err) &&
        lks_logits(session.channel, sequence, lks_npy_write_row, &npy, err) && lks_npy_commit(&npy, err);
    lks_npy_close(&npy);
    lks_session_close(&session);
    json_decref(sequence);
    return ok;
}
