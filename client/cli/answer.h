/* client/cli/answer.h: streams one answer to standard output. */
#ifndef LKS_CLIENT_CLI_ANSWER_H
#define LKS_CLIENT_CLI_ANSWER_H

#include "client/cli/session.h"
#include "proto/buffer.h"

/* Puts the sampling flags and the system message in body. */
bool lks_answer_prepare(json_t *body, const lks_options *options, lks_error *err);
/* Makes the sampling cautious if neither the flags nor the model say how to sample. */
bool lks_answer_temper(json_t *body, const lks_options *options, const lks_facts *facts, lks_error *err);
/* Prints the answer, ends its last line, and says if it was cut short. text gets what arrived, even if the
 * call fails. */
bool lks_answer_stream(lks_session *session, const char *route, json_t *body, lks_buffer *text,
                       lks_error *err);

#endif
