/* daemon/api/served_model.h: what the routes need of the model: its facts, its text and its defaults.
 * It never changes once it is open, so any number of threads may use it. */
#ifndef LKS_DAEMON_API_SERVED_MODEL_H
#define LKS_DAEMON_API_SERVED_MODEL_H

#include "daemon/api/conversation.h"
#include "daemon/engine/engine.h"

#define LKS_MOST_TEMPERATURE 100
#define LKS_LEAST_REPETITION_PENALTY 0.01
#define LKS_MOST_REPETITION_PENALTY 100

typedef struct {
    const char *name;
    const lks_engine_model *facts;
    lks_tokenizer *tokenizer; /* NULL if the model takes ids only */
    lks_chat_format chat, tool_chat;
    lks_lexicon lexicon;
    lks_buffer end_tokens; /* uint32_t each */
    lks_sampling sampling;
} lks_served_model;

/* Slow: keep it off the loop. name and facts are borrowed. The model must be closed even on failure. */
bool lks_served_model_open(lks_served_model *model, const char *name, const lks_engine_model *facts,
                           lks_error *err);
void lks_served_model_close(lks_served_model *model); /* Accepts a zeroed one. */

static inline const lks_chat_format *lks_format_for(const lks_served_model *model,
                                                    const lks_conversation *conversation) {
    return conversation->tools ? &model->tool_chat : &model->chat;
}

/* A token's bytes, with a control token spelled out. None without a tokenizer. */
const char *lks_token_bytes(const lks_served_model *model, uint32_t token, size_t *size);

#endif
