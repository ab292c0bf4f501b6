/* client/cli/chat.h: a conversation on the terminal. */
#ifndef LKS_CLIENT_CLI_CHAT_H
#define LKS_CLIENT_CLI_CHAT_H

#include "client/cli/session.h"

/* body holds the settings and any system message, and collects the turns. */
bool lks_chat(lks_session *session, json_t *body, lks_error *err);

#endif
