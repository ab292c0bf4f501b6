#include "daemon/api/served_model.h"

static void add_end_token(lks_served_model *model, int64_t id) {
    if (id >= 0 && id < model->facts->vocab)
        lks_buffer_append(&model->end_tokens, &(uint32_t){(uint32_t)id}, sizeof(uint32_t));
}

static void find_end_tokens(lks_served_model *model) {
    const lks_vocabulary *vocabulary = model->facts->vocabulary;
    size_t n_ids = vocabulary->stop_ids.size / sizeof(int32_t);
    const int32_t *ids = (const int32_t *)vocabulary->stop_ids.data;
    if (model->tokenizer)
        ids = lks_tokenizer_stop_ids(model->tokenizer, &n_ids);
    else if (vocabulary->eos_id.present)
        add_end_token(model, vocabulary->eos_id.value);
    for (size_t i = 0; i < n_ids; i++)
        add_end_token(model, ids[i]);
}

/* A value that no request could ask for is left out: it would fail every request. */
static void take_default(float *setting, lks_optional_real given, double least, double most) {
    if (given.present && given.value >= least && given.value <= most)
        *setting = (float)given.value;
}

static lks_sampling default_sampling(const lks_sampling_defaults *given) {
    lks_sampling sampling = LKS_SAMPLING_GREEDY;
    sampling.temperature = 1.0f;
    take_default(&sampling.temperature, given->temperature, 0, LKS_MOST_TEMPERATURE);
    take_default(&sampling.top_p, given->top_p, 0, 1);
    take_default(&sampling.min_p, given->min_p, 0, 1);
    take_default(&sampling.repetition_penalty, given->repetition_penalty, LKS_LEAST_REPETITION_PENALTY,
                 LKS_MOST_REPETITION_PENALTY);
    if (given->top_k.present && given->top_k.value > 0 && given->top_k.value <= UINT32_MAX)
        sampling.top_k = (uint32_t)given->top_k.value;
    if (given->do_sample.present && !given->do_sample.value)
        sampling.temperature = 0.0f;
    return sampling;
}

bool lks_served_model_open(lks_served_model *model, const char *name, const lks_engine_model *facts,
                           lks_error *err) {
    const lks_vocabulary *vocabulary = facts->vocabulary;
    *model =
        (lks_served_model){.name = name, .facts = facts, .sampling = default_sampling(&vocabulary->sampling)};
    if (vocabulary->kind != LKS_VOCABULARY_NONE && !lks_tokenizer_open(&model->tokenizer, vocabulary, err))
        return false;
    bool has_tool_template = vocabulary->tool_use_template.size > 0;
    lks_chat_format_open(&model->chat, &vocabulary->chat_template, model->tokenizer);
    lks_chat_format_open(&model->tool_chat,
                         has_tool_template ? &vocabulary->tool_use_template : &vocabulary->chat_template,
                         model->tokenizer);
    if (model->tokenizer && !lks_fill_lexicon(&model->lexicon, model->tokenizer, facts->vocab))
        return lks_fail(err, LKS_ENOMEM, "out of memory for the vocabulary");
    find_end_tokens(model);
    return !model->end_tokens.failed || lks_fail(err, LKS_ENOMEM, "out of memory for the end tokens");
}

void lks_served_model_close(lks_served_model *model) {
    lks_chat_format_close(&model->chat);
    lks_chat_format_close(&model->tool_chat);
    lks_tokenizer_close(model->tokenizer);
    lks_lexicon_free(&model->lexicon);
    lks_buffer_free(&model->end_tokens);
    *model = (lks_served_model){0};
}

const char *lks_token_bytes(const lks_served_model *model, uint32_t token, size_t *size) {
    *size = 0;
    return model->tokenizer ? lks_tokenizer_bytes(model->tokenizer, (int32_t)token, false, size) : "";
}
