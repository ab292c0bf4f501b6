/* proto/config_line.h: splits one line of a config file. It knows no key. */
#ifndef LKS_PROTO_CONFIG_LINE_H
#define LKS_PROTO_CONFIG_LINE_H

#include "proto/error.h"

#define LKS_MAX_KEY_BYTES 64

typedef struct {
    char key[LKS_MAX_KEY_BYTES]; /* in lower case, with - for _; empty for a comment or a blank line */
    char *value;                 /* without quotes, comment and the space around it; NULL after a key alone */
} lks_config_line;

/* text has no line end. It is cut in place, and line->value points into it. */
bool lks_config_line_split(char *text, lks_config_line *line, lks_error *err);
/* Removes the white space around punctuation in place. Between two words it leaves one plain space. */
void lks_tidy_spaces(char *text);

#endif
