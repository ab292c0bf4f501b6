/* POST /tokenize, POST /detokenize and GET /tokenizer_info */
#include "daemon/api/call.h"
#include "daemon/api/dialogue.h"
#include "daemon/text/json_write.h"

static bool encode(const lks_served_model *model, json_t *body, lks_buffer *ids, lks_problem *problem) {
    const json_t *prompt = lks_field(body, "prompt");
    if (!prompt && lks_field(body, "messages"))
        return lks_encode_dialogue(model, lks_read_chat_request, body, ids, problem);
    if (!json_is_string(prompt))
        return lks_invalid(problem, "prompt", "prompt must be a string");
    bool add_special = true;
    return lks_read_bool(body, "add_special_tokens", &add_special, problem) &&
           lks_encode_text(model, prompt, add_special, ids, problem);
}

static bool tokenize(lks_call *call, json_t *body, lks_problem *problem) {
    const lks_served_model *model = call->task.model;
    lks_buffer ids = {0};
    bool encoded = encode(model, body, &ids, problem);
    if (encoded) {
        size_t count = ids.size / sizeof(uint32_t);
        lks_buffer_puts(&call->out, "{\"tokens\":");
        lks_write_ids(&call->out, (const uint32_t *)ids.data, count);
        lks_buffer_printf(&call->out, ",\"count\":%zu,\"max_model_len\":%u}", count, model->facts->context);
    }
    lks_buffer_free(&ids);
    return encoded;
}

static bool detokenize(lks_call *call, json_t *body, lks_problem *problem) {
    const lks_served_model *model = call->task.model;
    if (!lks_need_tokenizer(model, "tokens", problem))
        return false;
    uint32_t known = lks_tokenizer_size(model->tokenizer);
    uint32_t vocab = known > model->facts->vocab ? known : model->facts->vocab;
    lks_buffer ids = {0}, text = {0};
    bool decoded = lks_read_ids(lks_field(body, "tokens"), "tokens", vocab, &ids, problem) &&
                   lks_decode_ids(model, &ids, &text, problem);
    if (decoded) {
        lks_buffer_puts(&call->out, "{\"prompt\":");
        lks_write_string(&call->out, text.data, text.size);
        lks_buffer_puts(&call->out, "}");
    }
    lks_buffer_free(&ids);
    lks_buffer_free(&text);
    return decoded;
}

void lks_api_write_tokenizer_info(const lks_served_model *model, lks_buffer *out) {
    static const char *const roles[] = {
        [LKS_ROLE_BOS] = "bos", [LKS_ROLE_EOS] = "eos", [LKS_ROLE_UNK] = "unk", [LKS_ROLE_PAD] = "pad"};
    const lks_buffer *source = &model->facts->vocabulary->chat_template;
    lks_buffer_puts(out, "{");
    for (lks_token_role role = 0; role < LKS_ROLE_COUNT; role++) {
        const char *text = lks_tokenizer_role_text(model->tokenizer, role);
        lks_buffer_printf(out, "\"%s_token\":", roles[role]);
        lks_write_text(out, text[0] ? text : NULL);
        lks_buffer_puts(out, ",");
    }
    lks_buffer_puts(out, "\"chat_template\":");
    lks_write_text(out, source->size > 0 ? source->data : NULL);
    lks_buffer_printf(out, ",\"vocab_size\":%u,\"model_max_length\":%u}",
                      lks_tokenizer_size(model->tokenizer), model->facts->context);
}

const lks_dialect lks_tokenize_dialect = {.read = tokenize};
const lks_dialect lks_detokenize_dialect = {.read = detokenize};
