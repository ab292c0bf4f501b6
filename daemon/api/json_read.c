#include "daemon/api/json_read.h"

#include <inttypes.h>
#include <math.h>

/* Some clients write every number as a real. Past 2^53 a real has lost digits. */
static bool get_integer(const json_t *value, int64_t *integer) {
    double real = json_real_value(value);
    bool is_whole = json_is_real(value) && fabs(real) < 0x1p53 && real == (double)(int64_t)real;
    *integer = is_whole ? (int64_t)real : json_integer_value(value);
    return is_whole || json_is_integer(value);
}

bool lks_read_bool(const json_t *object, const char *name, bool *value, lks_problem *problem) {
    const json_t *field = lks_field(object, name);
    if (field && !json_is_boolean(field))
        return lks_invalid(problem, name, "%s must be true or false", name);
    if (field)
        *value = json_is_true(field);
    return true;
}

bool lks_read_integer(const json_t *object, const char *name, int64_t least, int64_t most, int64_t *value,
                      lks_problem *problem) {
    const json_t *field = lks_field(object, name);
    if (!field || (get_integer(field, value) && *value >= least && *value <= most))
        return true;
    if (most == INT64_MAX && least != INT64_MIN)
        return lks_invalid(problem, name, "%s must be an integer of at least %" PRId64, name, least);
    return lks_invalid(problem, name, "%s must be an integer from %" PRId64 " to %" PRId64, name, least,
                       most);
}

bool lks_read_count(const json_t *object, const char *name, uint32_t least, uint32_t most, uint32_t *value,
                    lks_problem *problem) {
    int64_t wide = *value;
    if (!lks_read_integer(object, name, least, most, &wide, problem))
        return false;
    *value = (uint32_t)wide;
    return true;
}

bool lks_read_float(const json_t *object, const char *name, double least, double most, float *value,
                    lks_problem *problem) {
    const json_t *field = lks_field(object, name);
    if (!field)
        return true;
    double number = json_number_value(field);
    if (!json_is_number(field) || number < least || number > most)
        return lks_invalid(problem, name, "%s must be a number from %g to %g", name, least, most);
    *value = (float)number;
    return true;
}

bool lks_read_typed(const json_t *object, const char *name, json_type type, json_t **value,
                    lks_problem *problem) {
    static const char *const kinds[] = {
        [JSON_OBJECT] = "an object", [JSON_ARRAY] = "a list", [JSON_STRING] = "a string"};
    json_t *field = lks_field(object, name);
    if (field && json_typeof(field) != type)
        return lks_invalid(problem, name, "%s must be %s", name, kinds[type]);
    if (field)
        *value = field;
    return true;
}

bool lks_read_ids(const json_t *list, const char *name, uint32_t vocab, lks_buffer *ids,
                  lks_problem *problem) {
    if (!json_is_array(list))
        return lks_invalid(problem, name, "%s must be a list of token ids", name);
    for (size_t i = 0; i < json_array_size(list); i++) {
        int64_t id = 0;
        if (!get_integer(json_array_get(list, i), &id))
            return lks_invalid(problem, name, "%s: item %zu is not a token id", name, i);
        if (id < 0 || id >= vocab)
            return lks_invalid(problem, name,
                               "%s: token id %" PRId64 " is outside the vocabulary of %u tokens", name, id,
                               vocab);
        if (!lks_buffer_append(ids, &(uint32_t){(uint32_t)id}, sizeof(uint32_t)))
            return lks_no_memory(problem);
    }
    return true;
}
