/* daemon/text/reply/states.h: what the reader's states share. */
#ifndef LKS_DAEMON_TEXT_REPLY_STATES_H
#define LKS_DAEMON_TEXT_REPLY_STATES_H

#include "daemon/text/reply/reader.h"

#define LKS_MOST_NAME_BYTES 256
#define LKS_BLANKS " \t\r\n"

/* In place of the index of a marker. */
enum { LKS_NO_MARKER = -1, LKS_UNDECIDED = -2 };

static inline bool lks_go_to(lks_reader *reader, lks_reader_state *state) {
    reader->state = state;
    return true;
}

/* reader.c */
/* Which of the markers, a list that NULL ends, starts at `at`. The end of the bytes is undecided. */
int lks_marker_here(const lks_reader *reader, const char *const *markers);
/* Moves `at` to the first of them, or as far as is sure to hold none. */
int lks_seek_marker(lks_reader *reader, const char *const *markers);
#define LKS_MARKERS(...) ((const char *const[]){__VA_ARGS__, NULL})
/* Returns whether another byte follows. */
bool lks_skip_bytes(lks_reader *reader, const char *skipped);
/* The bytes from `start` to `end` as they are shown, valid until the next use. */
const lks_buffer *lks_shown(lks_reader *reader, size_t start, size_t end);

bool lks_open_call(lks_reader *reader, const char *name, size_t size);
/* Closes the call if one is open. Otherwise, what looked like one becomes text. */
bool lks_leave_call(lks_reader *reader);
/* For what cannot be read within the arguments, unless it is the end of the calls. The rest becomes text. */
bool lks_break_off_call(lks_reader *reader);

/* json_calls.c: moves `at` past the value of reader->scan, and returns false while that is unfinished. The
 * end of the calls ends it too. */
bool lks_scan_json(lks_reader *reader);

/* Each starts at its call's first byte. */
lks_reader_state lks_read_json_call, lks_read_named_call; /* json_calls.c */
lks_reader_state lks_read_tagged_call;                    /* tagged_calls.c */

#endif
