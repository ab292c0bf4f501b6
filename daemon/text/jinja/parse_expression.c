/* Expressions, by recursive descent, with Jinja's precedence (which is not quite Python's). */
#include "daemon/text/jinja/parser.h"

bool lks_j_token_is(const jtoken *token, const char *spelling) {
    return (token->kind == J_TOKEN_WORD || token->kind == J_TOKEN_SYMBOL) &&
           lks_j_text_is(token->spelling, spelling);
}

bool lks_j_accept(jparser *p, const char *spelling) {
    bool found = lks_j_token_is(p->token, spelling);
    p->c->line = p->token->line;
    p->token += found;
    return found;
}

void lks_j_unexpected(jparser *p, const char *wanted) {
    p->c->line = p->token->line;
    lks_j_syntax_error(p->c, "expected %s, found '%.*s'", wanted, J_SHOW(p->token->spelling));
}

void lks_j_expect(jparser *p, const char *spelling) {
    if (!lks_j_accept(p, spelling))
        lks_j_syntax_error(p->c, "expected '%s', found '%.*s'", spelling, J_SHOW(p->token->spelling));
}

const jtext *lks_j_expect_word(jparser *p) {
    if (p->token->kind != J_TOKEN_WORD)
        lks_j_unexpected(p, "a name");
    return (p->token++)->spelling;
}

jnode *lks_j_node(jparser *p, jnode_kind kind, jnode *subject) {
    jnode *node = lks_j_allocate(p->c, 1, sizeof *node);
    *node = (jnode){.kind = kind, .line = p->token[-1].line, .subject = subject};
    return node;
}

jnode **lks_j_append(jnode **tail, jnode *node) {
    *tail = node;
    while (*tail)
        tail = &(*tail)->next;
    return tail;
}

static jnode *constant(jparser *p, jvalue value) {
    jnode *node = lks_j_node(p, J_NODE_CONSTANT, NULL);
    node->constant = value;
    return node;
}

static jnode *nested(jparser *p, jrule *rule) {
    lks_j_enter(p->c);
    jnode *node = rule(p);
    lks_j_leave(p->c);
    return node;
}

jnode *lks_j_parse_items(jparser *p, jrule *element, const char *closer) {
    jnode *first = NULL;
    for (jnode **tail = &first; !lks_j_accept(p, closer);) {
        tail = lks_j_append(tail, element(p));
        if (!lks_j_accept(p, ",")) {
            lks_j_expect(p, closer);
            break;
        }
    }
    return first;
}

jnode *lks_j_parse_tuple(jparser *p, jrule *element) {
    jnode *first = nested(p, element);
    if (!lks_j_token_is(p->token, ","))
        return first;
    jnode *tuple = lks_j_node(p, J_NODE_TUPLE, NULL);
    jnode **tail = lks_j_append(&tuple->items, first);
    while (lks_j_accept(p, ",") && p->token->kind != J_TOKEN_TAG_END && !lks_j_token_is(p->token, ")"))
        tail = lks_j_append(tail, nested(p, element));
    return tuple;
}

static jnode *parse_entry(jparser *p) {
    jnode *key = lks_j_parse_expression(p);
    lks_j_expect(p, ":");
    key->next = lks_j_parse_expression(p);
    return key;
}

static jnode *parse_name(jparser *p) {
    const jtext *name = lks_j_expect_word(p);
    if (lks_j_text_among(name, "true True false False "))
        return constant(p, lks_j_bool(lks_j_text_among(name, "true True ")));
    if (lks_j_text_among(name, "none None "))
        return constant(p, lks_j_none());
    p->mentioned |= lks_j_text_is(name, "varargs") * J_TAKES_VARARGS |
                    lks_j_text_is(name, "kwargs") * J_TAKES_KWARGS |
                    lks_j_text_is(name, "caller") * J_TAKES_CALLER;
    jnode *node = lks_j_node(p, J_NODE_NAME, NULL);
    node->name = name;
    return node;
}

static jnode *parse_primary(jparser *p) {
    if (p->token->kind == J_TOKEN_WORD)
        return parse_name(p);
    if (p->token->kind == J_TOKEN_LITERAL) {
        jvalue value = (p->token++)->value;
        while (value.kind == J_STRING && p->token->value.kind == J_STRING)
            value.text = lks_j_concatenate(p->c, value.text, (p->token++)->value.text);
        /* A rendering must not append to the template's own memory. */
        return constant(p, value.kind == J_STRING
                               ? lks_j_string(lks_j_text(p->c, value.text->bytes, value.text->size, false))
                               : value);
    }
    if (lks_j_accept(p, "(")) {
        jnode *inner = lks_j_token_is(p->token, ")") ? lks_j_node(p, J_NODE_TUPLE, NULL)
                                                     : lks_j_parse_tuple(p, lks_j_parse_expression);
        lks_j_expect(p, ")");
        return inner;
    }
    bool is_list = lks_j_accept(p, "[");
    if (!is_list && !lks_j_accept(p, "{"))
        lks_j_unexpected(p, "an expression");
    jnode *node = lks_j_node(p, is_list ? J_NODE_LIST : J_NODE_DICT, NULL);
    node->items =
        is_list ? lks_j_parse_items(p, lks_j_parse_expression, "]") : lks_j_parse_items(p, parse_entry, "}");
    return node;
}

static jnode *parse_argument(jparser *p) {
    jnode *node = NULL;
    if (lks_j_accept(p, "*") || lks_j_accept(p, "**")) {
        node = lks_j_node(p, J_NODE_SPREAD, NULL);
        node->variant = lks_j_token_is(p->token - 1, "**");
    } else if (p->token->kind == J_TOKEN_WORD && lks_j_token_is(p->token + 1, "=")) {
        node = lks_j_node(p, J_NODE_KEYWORD, NULL);
        node->name = p->token->spelling;
        p->token += 2;
    } else {
        return lks_j_parse_expression(p);
    }
    node->subject = lks_j_parse_expression(p);
    return node;
}

/* After the opening parenthesis. */
static jnode *with_arguments(jparser *p, jnode *node) {
    node->items = lks_j_parse_items(p, parse_argument, ")");
    for (const jnode *item = node->items; item && item->next; item = item->next)
        if (item->kind == J_NODE_KEYWORD && item->next->kind != J_NODE_KEYWORD &&
            item->next->kind != J_NODE_SPREAD)
            lks_j_syntax_error(p->c, "a positional argument follows '%.*s='", J_SHOW(item->name));
    return node;
}

static jnode *parse_bound(jparser *p) {
    return lks_j_token_is(p->token, ":") || lks_j_token_is(p->token, "]") ? constant(p, lks_j_none())
                                                                          : lks_j_parse_expression(p);
}

static jnode *parse_subscript(jparser *p, jnode *subject) {
    jnode *node = lks_j_node(p, J_NODE_ITEM, subject);
    jnode *first = lks_j_token_is(p->token, ":") ? constant(p, lks_j_none())
                                                 : lks_j_parse_tuple(p, lks_j_parse_expression);
    if (lks_j_accept(p, ":")) {
        node->kind = J_NODE_SLICE;
        jnode **tail = lks_j_append(lks_j_append(&node->items, first), parse_bound(p));
        lks_j_append(tail, lks_j_accept(p, ":") ? parse_bound(p) : constant(p, lks_j_none()));
    } else {
        node->operand = first;
    }
    lks_j_expect(p, "]");
    return node;
}

static jnode *parse_member(jparser *p, jnode *subject) {
    jnode *node = lks_j_node(p, J_NODE_ATTRIBUTE, subject);
    if (p->token->value.kind == J_INT) {
        node->kind = J_NODE_ITEM;
        node->operand = parse_primary(p);
    } else {
        node->name = lks_j_expect_word(p);
    }
    return node;
}

static jnode *parse_postfix(jparser *p, jnode *node) {
    for (;;) {
        if (lks_j_accept(p, "."))
            node = parse_member(p, node);
        else if (lks_j_accept(p, "["))
            node = parse_subscript(p, node);
        else if (lks_j_accept(p, "("))
            node = with_arguments(p, lks_j_node(p, J_NODE_CALL, node));
        else
            return node;
    }
}

jnode *lks_j_parse_filter(jparser *p, jnode *subject) {
    jnode *node = lks_j_node(p, J_NODE_FILTER, subject);
    node->name = lks_j_expect_word(p);
    return lks_j_accept(p, "(") ? with_arguments(p, node) : node;
}

static bool starts_test_argument(const jtoken *token) {
    if (token->kind == J_TOKEN_WORD)
        return !lks_j_text_among(token->spelling, "else or and ");
    return token->kind == J_TOKEN_LITERAL || lks_j_token_is(token, "[") || lks_j_token_is(token, "{");
}

static jnode *parse_test(jparser *p, jnode *subject) {
    bool negated = lks_j_accept(p, "not");
    jnode *node = lks_j_node(p, J_NODE_TEST, subject);
    node->name = lks_j_expect_word(p);
    if (lks_j_accept(p, "("))
        with_arguments(p, node);
    else if (lks_j_token_is(p->token, "is"))
        lks_j_syntax_error(p->c, "tests cannot be chained");
    else if (starts_test_argument(p->token))
        node->items = parse_postfix(p, parse_primary(p));
    return negated ? lks_j_node(p, J_NODE_NOT, node) : node;
}

static jnode *parse_signed(jparser *p) {
    if (!lks_j_accept(p, "-") && !lks_j_accept(p, "+"))
        return parse_postfix(p, parse_primary(p));
    jnode *node = lks_j_node(p, J_NODE_SIGN, NULL);
    node->variant = lks_j_token_is(p->token - 1, "-");
    node->subject = nested(p, parse_signed);
    return node;
}

static jnode *parse_filtered(jparser *p) {
    for (jnode *node = parse_signed(p);;) {
        if (lks_j_accept(p, "|"))
            node = lks_j_parse_filter(p, node);
        else if (lks_j_accept(p, "is"))
            node = parse_test(p, node);
        else if (lks_j_accept(p, "("))
            node = with_arguments(p, lks_j_node(p, J_NODE_CALL, node));
        else
            return node;
    }
}

/* All of these group from the left, ** too. */
static jnode *parse_operations(jparser *p, int lowest) {
    static const struct {
        const char *symbol;
        int precedence;
        joperator operation;
    } operators[] = {{"+", 0, J_ADD},    {"-", 0, J_SUBTRACT},      {"~", 1, J_JOIN},   {"*", 2, J_MULTIPLY},
                     {"/", 2, J_DIVIDE}, {"//", 2, J_FLOOR_DIVIDE}, {"%", 2, J_MODULO}, {"**", 3, J_POWER}};
    for (jnode *node = parse_filtered(p);;) {
        size_t i = 0;
        while (i < LKS_COUNT(operators) &&
               !(operators[i].precedence >= lowest && lks_j_accept(p, operators[i].symbol)))
            i++;
        if (i == LKS_COUNT(operators))
            return node;
        node = lks_j_node(p, J_NODE_OPERATION, node);
        node->variant = (int)operators[i].operation;
        node->operand = parse_operations(p, operators[i].precedence + 1);
    }
}

/* Returns a jrelation, or -1. */
static int accept_relation(jparser *p) {
    static const char *const spellings[] = {[J_EQ] = "==", [J_NE] = "!=", [J_LT] = "<", [J_LE] = "<=",
                                            [J_GT] = ">",  [J_GE] = ">=", [J_IN] = "in"};
    for (size_t i = 0; i < LKS_COUNT(spellings); i++)
        if (lks_j_accept(p, spellings[i]))
            return (int)i;
    if (!lks_j_token_is(p->token, "not") || !lks_j_token_is(p->token + 1, "in"))
        return -1;
    p->token += 2;
    return J_NOT_IN;
}

static jnode *parse_comparison(jparser *p) {
    jnode *first = parse_operations(p, 0);
    int relation = accept_relation(p);
    if (relation < 0)
        return first;
    jnode *node = lks_j_node(p, J_NODE_COMPARISON, first);
    for (jnode **tail = &node->items; relation >= 0; relation = accept_relation(p)) {
        jnode *link = lks_j_node(p, J_NODE_RELATION, NULL);
        link->variant = relation;
        link->operand = parse_operations(p, 0);
        tail = lks_j_append(tail, link);
    }
    return node;
}

static jnode *parse_not(jparser *p) {
    return lks_j_accept(p, "not") ? lks_j_node(p, J_NODE_NOT, nested(p, parse_not)) : parse_comparison(p);
}

static jnode *parse_logic(jparser *p, bool is_and, jrule *operand) {
    jnode *node = operand(p);
    while (lks_j_accept(p, is_and ? "and" : "or")) {
        node = lks_j_node(p, J_NODE_LOGIC, node);
        node->variant = is_and;
        node->operand = operand(p);
    }
    return node;
}

static jnode *parse_and(jparser *p) {
    return parse_logic(p, true, parse_not);
}

jnode *lks_j_parse_or(jparser *p) {
    return parse_logic(p, false, parse_and);
}

jnode *lks_j_parse_expression(jparser *p) {
    lks_j_enter(p->c);
    jnode *node = lks_j_parse_or(p);
    while (lks_j_accept(p, "if")) {
        node = lks_j_node(p, J_NODE_CONDITIONAL, node);
        node->condition = lks_j_parse_or(p);
        node->otherwise =
            lks_j_accept(p, "else") ? lks_j_parse_expression(p) : constant(p, lks_j_undefined(NULL));
    }
    lks_j_leave(p->c);
    return node;
}
