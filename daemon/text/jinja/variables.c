#include "daemon/text/jinja/variables.h"

#include <string.h>

#include "proto/utf8.h"

/* What each byte of input adds to the budgets. A JSON value counts as BYTES_PER_VALUE more. */
enum { STEPS_PER_BYTE = 8, MEMORY_PER_BYTE = 32, BYTES_PER_VALUE = 8 };

static void allow_for(jcontext *c, size_t bytes) {
    c->step_limit += bytes * STEPS_PER_BYTE;
    c->memory_limit += bytes * MEMORY_PER_BYTE;
}

static jvalue import_string(jcontext *c, const char *bytes, size_t size, bool untrusted) {
    /* jansson's *_nocheck functions let anything in. */
    for (size_t at = 0, step = 1; at < size; at += step, step = 1)
        if ((unsigned char)bytes[at] >= 0x80 && lks_utf8_next(bytes + at, size - at, &step) != LKS_UTF8_VALID)
            lks_j_invalid(c, "a variable holds a string that is not valid UTF-8");
    allow_for(c, size + BYTES_PER_VALUE);
    return lks_j_string(lks_j_text(c, bytes, size, untrusted));
}

static jvalue import(jcontext *c, const json_t *json, bool untrusted);

static jdict *import_members(jcontext *c, jdict *dict, const json_t *json, bool untrusted) {
    json_t *object = (json_t *)json; /* jansson's iterators only read, but are not const */
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
        const char *key = json_object_iter_key(at);
#if JANSSON_VERSION_HEX >= 0x020e00
        size_t size = json_object_iter_key_len(at);
#else
        size_t size = strlen(key);
#endif
        jvalue name = import_string(c, key, size, untrusted);
        lks_j_dict_set(c, dict, name, import(c, json_object_iter_value(at), untrusted));
    }
    return dict;
}

static jvalue import_value(jcontext *c, const json_t *json, bool untrusted) {
    switch (json_typeof(json)) {
    case JSON_OBJECT:
        return lks_j_mapping(J_DICT, import_members(c, lks_j_dict(c), json, untrusted));
    case JSON_ARRAY: {
        allow_for(c, json_array_size(json));
        jlist *list = lks_j_list(c, json_array_size(json));
        for (size_t i = 0; i < json_array_size(json); i++)
            lks_j_push(c, list, import(c, json_array_get(json, i), untrusted));
        return lks_j_sequence(J_LIST, list);
    }
    case JSON_STRING:
        return import_string(c, json_string_value(json), json_string_length(json), untrusted);
    case JSON_INTEGER:
        return lks_j_int(json_integer_value(json));
    case JSON_REAL:
        return lks_j_float(json_real_value(json));
    case JSON_NULL:
        return lks_j_none();
    default:
        return lks_j_bool(json_is_true(json));
    }
}

static jvalue import(jcontext *c, const json_t *json, bool untrusted) {
    allow_for(c, BYTES_PER_VALUE);
    lks_j_enter(c);
    jvalue value = import_value(c, json, untrusted);
    lks_j_leave(c);
    return lks_j_tainted(value, untrusted);
}

/* Templates build control tokens around roles, as in '<|' + role + '|>'. */
static void trust_known_roles(jcontext *c, const jdict *variables) {
    static const jtext messages_key = J_LITERAL("messages");
    static const jtext role_key = J_LITERAL("role");
    const jvalue *messages = lks_j_dict_find(c, variables, lks_j_string(&messages_key));
    for (size_t i = 0; messages && messages->kind == J_LIST && i < messages->list->count; i++) {
        jvalue message = messages->list->items[i];
        jvalue *role =
            message.kind == J_DICT ? lks_j_dict_find(c, message.dict, lks_j_string(&role_key)) : NULL;
        if (role && role->kind == J_STRING &&
            lks_j_text_among(role->text, "system user assistant tool developer ipython "))
            *role = lks_j_string(lks_j_text(c, role->text->bytes, role->text->size, false));
    }
}

void lks_j_import_variables(jcontext *c, jdict *variables, const json_t *trusted, const json_t *request) {
    static const jtext always_passed[] = {J_LITERAL("tools"), J_LITERAL("documents")};
    if ((trusted && !json_is_object(trusted)) || (request && !json_is_object(request)))
        lks_j_invalid(c, "the variables are not a JSON object");
    for (size_t i = 0; i < LKS_COUNT(always_passed); i++)
        lks_j_dict_set(c, variables, lks_j_string(&always_passed[i]), lks_j_none());
    import_members(c, variables, request, true);
    trust_known_roles(c, variables);
    import_members(c, variables, trusted, false);
}
