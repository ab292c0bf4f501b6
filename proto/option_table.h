/* proto/option_table.h: the tables behind proto/options.h. */
#ifndef LKS_PROTO_OPTION_TABLE_H
#define LKS_PROTO_OPTION_TABLE_H

#include "proto/buffer.h"
#include "proto/options.h"

#define LKS_ON(command) (1u << LKS_COMMAND_##command)
#define LKS_MAX_FLAGS 64 /* lks_options.given has a bit for each */

typedef enum {
    LKS_FLAG_SWITCH,  /* bool, takes no value */
    LKS_FLAG_ON_OFF,  /* bool */
    LKS_FLAG_TEXT,    /* const char *, may be empty */
    LKS_FLAG_NAME,    /* const char *, not empty */
    LKS_FLAG_CHOICE,  /* const char *, one of the words in `value` */
    LKS_FLAG_LEVEL,   /* lks_log_level, by its place in `value` */
    LKS_FLAG_COUNT,   /* uint32_t */
    LKS_FLAG_COUNTS,  /* lks_count_list */
    LKS_FLAG_WIDTH,   /* uint32_t: drafted tokens, or 0 for auto */
    LKS_FLAG_INTEGER, /* int64_t */
    LKS_FLAG_SIZE,    /* uint64_t */
    LKS_FLAG_REAL,    /* double */
    LKS_FLAG_WORKER,  /* lks_worker_list */
} lks_flag_kind;

typedef struct {
    const char *name;
    const char *value; /* as --help shows it */
    lks_flag_kind kind;
    unsigned commands; /* LKS_ON of each; a daemon gets the flags that have LKS_ON(DAEMON) */
    size_t offset;     /* in lks_options */
    int64_t least, most;
    const char *help;
} lks_flag;

typedef struct {
    const char *name, *title, *arguments, *summary;
    bool takes_model, takes_prompt;
} lks_command_row;

extern const lks_flag lks_flags[];
extern const size_t lks_n_flags;
extern const lks_command_row lks_commands[LKS_COMMAND_NONE + 1];

static inline bool lks_flag_belongs(const lks_flag *flag, lks_command command) {
    return flag->commands >> command & 1;
}

/* Whole lines about a command's arguments, or "". */
const char *lks_command_notes(lks_command command);
/* The flag called name[0, length), or NULL. */
const lks_flag *lks_flag_find(const char *name, size_t length);
/* Reads the digits that text starts with, and points *end past them. */
bool lks_read_whole(const char *text, const char **end, uint64_t *value);
bool lks_worker_list_add(lks_worker_list *list, const char *text, lks_error *err);
bool lks_flag_read(const lks_flag *flag, const char *value, lks_options *options, lks_error *err);
/* Appends the flag as arguments, each with its NUL, and returns how many. */
size_t lks_flag_write(const lks_flag *flag, const lks_options *options, lks_buffer *words);

#endif
