#include "daemon/text/jinja/parser.h"

#include <string.h>

static jnode *parse_statement(jparser *p);

static void end_tag(jparser *p) {
    if (p->token->kind != J_TOKEN_TAG_END)
        lks_j_unexpected(p, "the end of the tag");
    p->token++;
}

/* Reads statements up to the end, or up to a block that starts with one of the words in `ends`. */
static jnode *parse_statements(jparser *p, const char *ends) {
    jnode *first = NULL;
    for (jnode **tail = &first; p->token->kind != J_TOKEN_END;) {
        const jtoken *token = p->token;
        if (token->kind == J_TOKEN_BLOCK_BEGIN && lks_j_text_among(token[1].spelling, ends))
            break;
        p->token++;
        jnode *node =
            token->kind == J_TOKEN_BLOCK_BEGIN ? parse_statement(p) : lks_j_node(p, J_NODE_PRINT, NULL);
        if (token->kind == J_TOKEN_DATA) {
            node->subject = lks_j_node(p, J_NODE_CONSTANT, NULL);
            node->subject->constant = lks_j_string(token->spelling);
        } else {
            if (token->kind == J_TOKEN_PRINT_BEGIN)
                node->subject = lks_j_parse_tuple(p, lks_j_parse_expression);
            end_tag(p);
        }
        tail = lks_j_append(tail, node);
    }
    return first;
}

/* Reads the end of the opening tag, the body, and the word that ends it. */
static jnode *parse_body(jparser *p, const char *ends) {
    int line = p->token->line;
    lks_j_accept(p, ":");
    end_tag(p);
    lks_j_enter(p->c);
    jnode *body = parse_statements(p, ends);
    lks_j_leave(p->c);
    if (p->token->kind == J_TOKEN_END) {
        p->c->line = line;
        lks_j_syntax_error(p->c, "this block has no '%.*s'", (int)strcspn(ends, " "), ends);
    }
    p->token += 2;
    return body;
}

static bool ended_with(const jparser *p, const char *word) {
    return lks_j_token_is(p->token - 1, word);
}

static jnode *parse_variable(jparser *p) {
    jnode *node = lks_j_node(p, J_NODE_NAME, NULL);
    node->name = lks_j_expect_word(p);
    if (lks_j_text_among(node->name, "true false none True False None "))
        lks_j_syntax_error(p->c, "cannot assign to '%.*s'", J_SHOW(node->name));
    return node;
}

static jnode *parse_target(jparser *p) {
    if (!lks_j_accept(p, "("))
        return parse_variable(p);
    jnode *inner = lks_j_parse_tuple(p, parse_target);
    lks_j_expect(p, ")");
    return inner;
}

static jnode *parse_set_target(jparser *p) {
    jnode *node = parse_target(p);
    if (node->kind == J_NODE_NAME && lks_j_accept(p, ".")) {
        node = lks_j_node(p, J_NODE_ATTRIBUTE, node);
        node->name = lks_j_expect_word(p);
    }
    return node;
}

static jnode *parse_if(jparser *p) {
    jnode *first = lks_j_node(p, J_NODE_IF, NULL);
    for (jnode *branch = first;; branch = branch->otherwise) {
        branch->condition = lks_j_parse_tuple(p, lks_j_parse_or);
        branch->body = parse_body(p, "endif elif else ");
        if (!ended_with(p, "elif")) {
            if (ended_with(p, "else"))
                branch->otherwise = parse_body(p, "endif ");
            return first;
        }
        branch->otherwise = lks_j_node(p, J_NODE_IF, NULL);
        branch->otherwise->variant = 1;
    }
}

static jnode *parse_for(jparser *p) {
    jnode *node = lks_j_node(p, J_NODE_FOR, NULL);
    node->operand = lks_j_parse_tuple(p, parse_target);
    lks_j_expect(p, "in");
    node->subject = lks_j_parse_tuple(p, lks_j_parse_or);
    if (lks_j_accept(p, "if"))
        node->condition = lks_j_parse_expression(p);
    if (lks_j_accept(p, "recursive"))
        lks_j_unsupported(p->c, "a 'recursive' loop is not supported");
    bool was_in_loop = p->in_loop;
    p->in_loop = true;
    node->body = parse_body(p, "endfor else ");
    p->in_loop = was_in_loop;
    if (ended_with(p, "else"))
        node->otherwise = parse_body(p, "endfor ");
    return node;
}

static jnode *finish_block(jparser *p, jnode *node, const char *ends) {
    while (lks_j_accept(p, "|"))
        node->subject = lks_j_parse_filter(p, node->subject);
    node->body = parse_body(p, ends);
    return node;
}

static jnode *parse_set(jparser *p) {
    jnode *node = lks_j_node(p, J_NODE_BLOCK, lks_j_node(p, J_NODE_CAPTURED, NULL));
    node->operand = lks_j_parse_tuple(p, parse_set_target);
    if (!lks_j_accept(p, "="))
        return finish_block(p, node, "endset ");
    node->kind = J_NODE_SET;
    node->subject = lks_j_parse_tuple(p, lks_j_parse_expression);
    return node;
}

static jnode *parse_filter_block(jparser *p) {
    jnode *filter = lks_j_parse_filter(p, lks_j_node(p, J_NODE_CAPTURED, NULL));
    return finish_block(p, lks_j_node(p, J_NODE_BLOCK, filter), "endfilter ");
}

static jnode *parse_parameter(jparser *p) {
    jnode *node = parse_variable(p);
    if (lks_j_accept(p, "="))
        node->subject = lks_j_parse_expression(p);
    return node;
}

static jnode *parse_parameters(jparser *p) {
    jnode *first = lks_j_parse_items(p, parse_parameter, ")");
    for (const jnode *item = first; item && item->next; item = item->next)
        if (item->subject && !item->next->subject)
            lks_j_syntax_error(p->c, "the parameter '%.*s' needs a default", J_SHOW(item->next->name));
    return first;
}

static jnode *parse_function(jparser *p, const jtext *name, jnode *parameters, const char *ends) {
    jnode *node = lks_j_node(p, J_NODE_FUNCTION, NULL);
    jparser inner = {.c = p->c, .token = p->token};
    node->name = name;
    node->items = parameters;
    node->body = parse_body(&inner, ends);
    node->variant = inner.mentioned;
    p->token = inner.token;
    p->mentioned |= inner.mentioned;
    return node;
}

static jnode *parse_macro(jparser *p) {
    jnode *node = lks_j_node(p, J_NODE_SET, NULL);
    node->operand = parse_variable(p);
    lks_j_expect(p, "(");
    node->subject = parse_function(p, node->operand->name, parse_parameters(p), "endmacro ");
    return node;
}

static const jtext caller = J_LITERAL("caller");

/* The block becomes a macro, and that the call's `caller` argument. */
static jnode *parse_call(jparser *p) {
    jnode *parameters = lks_j_accept(p, "(") ? parse_parameters(p) : NULL;
    jnode *call = lks_j_parse_expression(p);
    if (call->kind != J_NODE_CALL)
        lks_j_syntax_error(p->c, "'call' needs a call");
    jnode *argument = lks_j_node(p, J_NODE_KEYWORD, parse_function(p, &caller, parameters, "endcall "));
    argument->name = &caller;
    argument->next = call->items;
    call->items = argument;
    return lks_j_node(p, J_NODE_PRINT, call);
}

/* transformers' tag marks text for training. Its body is a macro that is called at once. */
static jnode *parse_generation(jparser *p) {
    jnode *function = parse_function(p, &caller, NULL, "endgeneration ");
    return lks_j_node(p, J_NODE_PRINT, lks_j_node(p, J_NODE_CALL, function));
}

static jnode *parse_with(jparser *p) {
    jnode *node = lks_j_node(p, J_NODE_SCOPE, NULL);
    for (jnode **tail = &node->items; p->token->kind != J_TOKEN_TAG_END;) {
        if (node->items)
            lks_j_expect(p, ",");
        jnode *assignment = lks_j_node(p, J_NODE_SET, NULL);
        assignment->operand = lks_j_parse_tuple(p, parse_target);
        lks_j_expect(p, "=");
        assignment->subject = lks_j_parse_expression(p);
        tail = lks_j_append(tail, assignment);
    }
    node->body = parse_body(p, "endwith ");
    return node;
}

static jnode *parse_jump(jparser *p) {
    if (!p->in_loop)
        lks_j_syntax_error(p->c, "'%.*s' is outside a loop", J_SHOW(p->token[-1].spelling));
    return lks_j_node(p, ended_with(p, "break") ? J_NODE_BREAK : J_NODE_CONTINUE, NULL);
}

static jnode *parse_statement(jparser *p) {
    static const struct {
        const char *word;
        jrule *parse;
    } statements[] = {{"if", parse_if},         {"for", parse_for},
                      {"set", parse_set},       {"macro", parse_macro},
                      {"call", parse_call},     {"filter", parse_filter_block},
                      {"with", parse_with},     {"break", parse_jump},
                      {"continue", parse_jump}, {"generation", parse_generation}};
    for (size_t i = 0; i < LKS_COUNT(statements); i++)
        if (lks_j_accept(p, statements[i].word))
            return statements[i].parse(p);
    const jtext *word = lks_j_expect_word(p);
    if (lks_j_text_among(word, "include import from extends block autoescape print do "))
        lks_j_unsupported(p->c, "the tag '%.*s' is not supported", J_SHOW(word));
    lks_j_syntax_error(p->c, "unexpected tag '%.*s'", J_SHOW(word));
}

const jnode *lks_j_parse(jcontext *c, const char *source, size_t size) {
    return parse_statements(&(jparser){.c = c, .token = lks_j_lex(c, source, size)}, "");
}
