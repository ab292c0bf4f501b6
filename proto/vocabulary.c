#include "proto/vocabulary.h"

#include "proto/error.h"

static const uint32_t *list_ends(const lks_string_list *list) {
    return (const void *)list->ends.data;
}

bool lks_string_list_add(lks_string_list *list, const void *bytes, size_t size) {
    if (size > UINT32_MAX - list->bytes.size || !lks_buffer_append(&list->bytes, bytes, size))
        return false;
    uint32_t end = (uint32_t)list->bytes.size;
    return lks_buffer_append(&list->ends, &end, sizeof end);
}

uint32_t lks_string_list_count(const lks_string_list *list) {
    return (uint32_t)(list->ends.size / sizeof(uint32_t));
}

const char *lks_string_list_get(const lks_string_list *list, uint32_t index, size_t *size) {
    uint32_t start = index > 0 ? list_ends(list)[index - 1] : 0;
    *size = list_ends(list)[index] - start;
    return *size > 0 ? list->bytes.data + start : "";
}

bool lks_string_list_valid(const lks_string_list *list) {
    uint32_t end = 0;
    for (uint32_t i = 0; i < lks_string_list_count(list); i++) {
        if (list_ends(list)[i] < end)
            return false;
        end = list_ends(list)[i];
    }
    return end == list->bytes.size && list->ends.size % sizeof end == 0;
}

void lks_string_list_free(lks_string_list *list) {
    lks_buffer_free(&list->bytes);
    lks_buffer_free(&list->ends);
}

void lks_vocabulary_free(lks_vocabulary *vocabulary) {
    lks_buffer *buffers[] = {
        &vocabulary->tokenizer_json,
        &vocabulary->tokenizer_config_json,
        &vocabulary->special_tokens_map_json,
        &vocabulary->model,
        &vocabulary->pre,
        &vocabulary->token_types,
        &vocabulary->scores,
        &vocabulary->chat_template,
        &vocabulary->tool_use_template,
        &vocabulary->stop_ids,
    };
    for (size_t i = 0; i < LKS_COUNT(buffers); i++)
        lks_buffer_free(buffers[i]);
    lks_string_list_free(&vocabulary->tokens);
    lks_string_list_free(&vocabulary->merges);
    *vocabulary = (lks_vocabulary){0};
}
