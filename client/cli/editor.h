/* client/cli/editor.h: reads messages from the terminal, with editing and history. It draws on standard
 * error. */
#ifndef LKS_CLIENT_CLI_EDITOR_H
#define LKS_CLIENT_CLI_EDITOR_H

#include "client/lib/cancel.h"

typedef struct lks_editor lks_editor;

bool lks_editor_open(lks_editor **out, lks_cancel cancel, lks_error *err);
/* The next message, valid until the next call: empty if cancelled, NULL at the end of input. Pasted lines
 * make one message. */
const char *lks_editor_read(lks_editor *editor);
void lks_editor_close(lks_editor *editor);

#endif
