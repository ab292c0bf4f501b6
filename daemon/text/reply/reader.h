/* daemon/text/reply/reader.h: reads generated tokens into reasoning, text and tool calls as they arrive. The
 * result does not depend on how the bytes were cut into tokens, and the time is linear in them. */
#ifndef LKS_DAEMON_TEXT_REPLY_READER_H
#define LKS_DAEMON_TEXT_REPLY_READER_H

#include "daemon/text/output.h"
#include "daemon/text/reply/arguments.h"
#include "daemon/text/reply/syntax.h"

/* What a request expects of its replies. */
typedef struct {
    const lks_tokenizer *tokenizer;
    const lks_syntax *syntax; /* NULL: all is text */
    bool starts_text;         /* the reply is a text of its own, not a continuation */
    lks_thought thought;
    json_t *tools; /* the schemas of their parameters, by name. NULL: nothing is a call. */
    bool takes_one_call;
    bool is_constrained;   /* so its JSON is well formed */
    bool is_calls_or_text; /* text that has begun holds no call */
    lks_stops stops;       /* they are looked for only in text */
} lks_reply_form;

typedef struct lks_reader lks_reader;
/* A state of the reader. It returns false to wait for more bytes. */
typedef bool lks_reader_state(lks_reader *reader);

/* How far a JSON value has been skipped. */
typedef struct {
    size_t start, depth;
    bool in_string;
} lks_json_scan;

struct lks_reader {
    lks_reply reply;
    const lks_stop *stopped_by;
    bool has_surplus_call; /* the reply is over, as it is at a stop string */

    /* The rest is private to this folder. */
    const lks_reply_form *form;
    lks_reader_state *state;
    lks_buffer partial; /* the start of a character */
    lks_buffer marked;  /* the reply so far */
    size_t at;          /* has been looked at */
    size_t from;        /* has gone into parts, or has been dropped */
    size_t solid;       /* the end of the last byte before `at` that is no white space */
    size_t call_in_thought;
    bool has_bytes, is_last, is_cut;
    lks_part_kind prose; /* what that which is no call becomes */
    lks_output output;
    lks_buffer scratch, released;

    lks_arguments arguments;
    bool is_announced; /* a marker has said that calls follow */
    bool is_in_arguments, has_envelope;
    bool has_own_lines;           /* the value began on a line below its tag */
    size_t name_at, arguments_at; /* of the object around them, while the call is not yet open */
    size_t resume_at;
    lks_buffer key;
    lks_json_scan scan;
};

/* form is borrowed. Each returns false if memory ran out; the reader must be freed either way. */
bool lks_reader_init(lks_reader *reader, const lks_reply_form *form);
bool lks_reader_take(lks_reader *reader, uint32_t token);
/* is_cut: the model had not ended the reply, so an unfinished call stays so. */
bool lks_reader_finish(lks_reader *reader, bool is_cut);
void lks_reader_free(lks_reader *reader); /* Accepts a zeroed one. */

static inline bool lks_reader_is_thinking(const lks_reader *reader) {
    return reader->prose == LKS_PART_REASONING;
}

#endif
