/* daemon/text/jinja/value.h: the values of a template, which behave as Python's do. */
#ifndef LKS_DAEMON_TEXT_JINJA_VALUE_H
#define LKS_DAEMON_TEXT_JINJA_VALUE_H

#include "daemon/text/jinja/text.h"

typedef enum {
    J_ABSENT, /* an argument that was not given; templates never see it */
    J_UNDEFINED,
    J_NONE,
    J_BOOL,
    J_INT,
    J_FLOAT,
    J_STRING,
    J_LIST, /* from here to J_GENERATOR, the items are in .list */
    J_TUPLE,
    J_RANGE,
    J_KEYS,
    J_VALUES,
    J_ITEMS,
    J_GENERATOR, /* computed at once, but always true, of unknown length, and used up by reading */
    J_DICT,
    J_NAMESPACE,
    J_LOOP,
    J_MACRO,
    J_FUNCTION,
} jkind;

typedef struct jlist jlist;
typedef struct jdict jdict;
typedef struct jloop jloop;
typedef struct jmacro jmacro;
typedef struct jfunction jfunction;

typedef struct {
    jkind kind;
    /* Whether what is printed for a number, a constant or a container's punctuation is untrusted.
     * A string's own bytes say so for it. */
    bool untrusted;
    bool markup;   /* a string from `safe` or `escape` */
    uint8_t owner; /* the kind that an undefined attribute was sought in, or J_ABSENT */
    union {
        int64_t integer; /* a bool too */
        double real;
        const jtext *text; /* for an undefined value its name, or NULL */
        jlist *list;
        jdict *dict; /* a namespace too */
        jloop *loop;
        const jmacro *macro;
        const jfunction *function;
    };
} jvalue;

struct jlist {
    jvalue *items;
    size_t count, capacity; /* concatenation may use the spare capacity, once */
};

typedef struct {
    jvalue key, value;
} jentry;

struct jdict {
    jentry *entries; /* in order of insertion */
    size_t count, capacity;
    uint32_t *slots; /* for a large dict, a hash table of entry numbers from 1, twice the capacity */
    size_t position; /* in the arena, for lks_j_note_change */
};

static inline jvalue lks_j_undefined(const jtext *name) {
    return (jvalue){.kind = J_UNDEFINED, .text = name};
}
static inline jvalue lks_j_none(void) {
    return (jvalue){.kind = J_NONE};
}
static inline jvalue lks_j_bool(bool truth) {
    return (jvalue){.kind = J_BOOL, .integer = truth};
}
static inline jvalue lks_j_int(int64_t integer) {
    return (jvalue){.kind = J_INT, .integer = integer};
}
static inline jvalue lks_j_float(double real) {
    return (jvalue){.kind = J_FLOAT, .real = real};
}
static inline jvalue lks_j_string(const jtext *text) {
    return (jvalue){.kind = J_STRING, .text = text};
}
static inline jvalue lks_j_sequence(jkind kind, jlist *list) {
    return (jvalue){.kind = kind, .list = list};
}
static inline jvalue lks_j_mapping(jkind kind, jdict *dict) {
    return (jvalue){.kind = kind, .dict = dict};
}

static inline jvalue lks_j_tainted(jvalue value, bool untrusted) {
    value.untrusted |= untrusted;
    return value;
}

static inline bool lks_j_is_integer(jvalue value) {
    return value.kind == J_BOOL || value.kind == J_INT;
}
static inline bool lks_j_is_number(jvalue value) {
    return lks_j_is_integer(value) || value.kind == J_FLOAT;
}
static inline bool lks_j_has_list(jvalue value) {
    return value.kind >= J_LIST && value.kind <= J_GENERATOR;
}
static inline bool lks_j_is_indexed(jvalue value) {
    return value.kind >= J_LIST && value.kind <= J_RANGE;
}
/* Whether an optional argument was given, and is not none. */
static inline bool lks_j_given(jvalue value) {
    return value.kind != J_ABSENT && value.kind != J_NONE;
}
static inline double lks_j_real(jvalue number) {
    return number.kind == J_FLOAT ? number.real : (double)number.integer;
}

/* value.c */
const char *lks_j_kind_name(jkind kind);
bool lks_j_truth(jvalue value);
bool lks_j_has_length(jvalue value);
size_t lks_j_length(jcontext *c, jvalue value);
void lks_j_need_defined(jcontext *c, jvalue value);
/* These fail, naming `what`, on a value of another type. */
const jtext *lks_j_need_string(jcontext *c, jvalue value, const char *what);
int64_t lks_j_need_int(jcontext *c, jvalue value, const char *what);
int64_t lks_j_optional_int(jcontext *c, jvalue value, int64_t otherwise, const char *what);
int64_t lks_j_truncate(jcontext *c, double real);

jlist *lks_j_list(jcontext *c, size_t capacity);
jlist *lks_j_list_view(jcontext *c, jvalue *items, size_t count);
void lks_j_push(jcontext *c, jlist *list, jvalue item);
void lks_j_reverse(jlist *list);
/* The items that a loop over the value would see. The caller must not change them. */
jlist *lks_j_iterate(jcontext *c, jvalue value);

/* dict.c */
jdict *lks_j_dict(jcontext *c);
void lks_j_need_hashable(jcontext *c, jvalue key);
jvalue *lks_j_dict_find(jcontext *c, const jdict *dict, jvalue key); /* NULL if it is not there */
void lks_j_dict_set(jcontext *c, jdict *dict, jvalue key, jvalue value);
jlist *lks_j_dict_view(jcontext *c, const jdict *dict, jkind view); /* J_KEYS, J_VALUES or J_ITEMS */

/* compare.c */
typedef enum { J_EQ, J_NE, J_LT, J_LE, J_GT, J_GE, J_IN, J_NOT_IN } jrelation;

bool lks_j_equal(jcontext *c, jvalue a, jvalue b);
bool lks_j_related(jcontext *c, jrelation relation, jvalue a, jvalue b);
/* Returns the values in the stable order of their keys. It reorders entries. */
jlist *lks_j_sort(jcontext *c, jentry *entries, size_t count, bool descending);

/* operators.c */
typedef enum { J_ADD, J_SUBTRACT, J_MULTIPLY, J_DIVIDE, J_FLOOR_DIVIDE, J_MODULO, J_POWER, J_JOIN } joperator;

jvalue lks_j_operate(jcontext *c, joperator operation, jvalue a, jvalue b);
jvalue lks_j_signed(jcontext *c, jvalue value, bool negate);

/* access.c */
jvalue lks_j_attribute(jcontext *c, jvalue owner, const jtext *name); /* owner.name */
jvalue lks_j_item(jcontext *c, jvalue owner, jvalue key);             /* owner[key] */
jvalue lks_j_slice(jcontext *c, jvalue owner, jvalue start, jvalue stop, jvalue step);
/* How many of start, start + step, ... come before stop. */
uint64_t lks_j_count_steps(int64_t start, int64_t stop, int64_t step);

#endif
