#include "router/jinja/evaluate.h"

#include "common/check.h"
#include "router/jinja/access.h"

static struct value name_of(const struct node *node)
{
    return value_string(unmarked(node->name));
}

static struct value look_up(struct runtime *runtime, const struct scope *scope, const struct node *variable)
{
    for (; scope; scope = scope->parent) {
        const struct value *found = dict_find(runtime, &scope->variables, name_of(variable));
        if (found) return *found;
    }
    const struct builtin *function = builtin_find(global_functions, variable->name);
    return function ? (struct value){.kind = VALUE_BUILTIN, .builtin = {function, NULL}}
                    : value_missing(variable->name);
}

static void spread_positional(struct runtime *runtime, struct value value, struct items *positional)
{
    const struct items items = value_iterate(runtime, value);
    for (size_t i = 0; i < items.count && runtime_spend(runtime, 1); i++)
        items_push(runtime, positional, items.at[i]);
}

static void spread_named(struct runtime *runtime, struct value value, struct dict *named)
{
    if (value.kind != VALUE_DICT) value_refuse(runtime, value, "**");
    for (size_t i = 0; !runtime->failed && i < value.dict->keys.count; i++) {
        const struct value name = value.dict->keys.at[i];
        if (name.kind != VALUE_STRING)
            value_refuse(runtime, name, "an argument's name");
        else if (dict_find(runtime, named, name))
            runtime_fail(runtime, "the argument '%.*s' is passed twice", SPAN_EXCERPT(name.text));
        else
            dict_add(runtime, named, name, value.dict->values.at[i]);
    }
}

static struct arguments evaluate_each(struct runtime *runtime, struct scope *scope, const struct node *items)
{
    struct arguments arguments = {0};
    for (const struct node *item = items; item; item = item->next) {
        if (item->kind == NODE_NAMED)
            dict_set(runtime, &arguments.named, name_of(item), evaluate(runtime, scope, item->operand));
        else if (item->kind == NODE_SPREAD && span_is(item->name, "*"))
            spread_positional(runtime, evaluate(runtime, scope, item->operand), &arguments.positional);
        else if (item->kind == NODE_SPREAD)
            spread_named(runtime, evaluate(runtime, scope, item->operand), &arguments.named);
        else
            items_push(runtime, &arguments.positional, evaluate(runtime, scope, item));
    }
    return arguments;
}

static struct value evaluate_dict(struct runtime *runtime, struct scope *scope, const struct node *node)
{
    struct dict dict = {0};
    for (const struct node *key = node->items; key; key = key->next->next) {
        const struct value name = evaluate(runtime, scope, key);
        dict_set(runtime, &dict, name, evaluate(runtime, scope, key->next));
    }
    return value_dict(runtime, dict);
}

static struct value text_of(struct runtime *runtime, struct scope *scope, const struct node *statements)
{
    struct marked_buffer out = {0};
    const uint32_t line = runtime->line;
    execute(runtime, scope, statements, &out);
    runtime->line = line;
    return value_take_string(runtime, &out);
}

static struct value call_macro(struct runtime *runtime, struct value macro, struct arguments arguments)
{
    const struct node *definition = macro.macro.definition;
    struct scope *scope = scope_create(runtime, macro.macro.scope);
    size_t position = 0, names_used = 0;
    for (const struct node *parameter = definition->items; parameter; parameter = parameter->next) {
        const struct value *named = dict_find(runtime, &arguments.named, name_of(parameter));
        struct value value = value_missing(parameter->name);
        if (position < arguments.positional.count) {
            value = arguments.positional.at[position++];
        } else if (named) {
            value = *named;
            names_used++;
        } else if (parameter->operand) {
            value = evaluate(runtime, scope, parameter->operand);
        }
        dict_set(runtime, &scope->variables, name_of(parameter), value);
    }
    if (position < arguments.positional.count || names_used < arguments.named.keys.count)
        runtime_fail(runtime, "%.*s: an argument that the macro does not take",
                     SPAN_EXCERPT(definition->name));
    return text_of(runtime, scope, definition->body);
}

static struct value evaluate_call(struct runtime *runtime, struct scope *scope, const struct node *node,
                                  struct value callee)
{
    const struct arguments arguments = evaluate_each(runtime, scope, node->items);
    if (callee.kind == VALUE_MACRO) return call_macro(runtime, callee, arguments);
    if (callee.kind != VALUE_BUILTIN) return value_refuse(runtime, callee, "a call");
    const struct value self = callee.builtin.self ? *callee.builtin.self : UNDEFINED;
    return builtin_call(runtime, callee.builtin.function, self, arguments);
}

static struct value fail_for_lack(struct runtime *runtime, const struct node *node)
{
    if (runtime->failed) return UNDEFINED;
    runtime_fail(runtime, "%.*s", (int)node->name.size, node->name.data);
    runtime->err->kind = ERROR_UNSUPPORTED;
    return UNDEFINED;
}

static struct value apply_builtin(struct runtime *runtime, struct scope *scope, const struct node *node,
                                  struct value subject)
{
    if (node->kind == NODE_LACKING) return fail_for_lack(runtime, node);
    return builtin_call(runtime, node->builtin, subject, evaluate_each(runtime, scope, node->items));
}

static struct value evaluate_capture(struct runtime *runtime, struct scope *scope, const struct node *node)
{
    struct value value = text_of(runtime, scope_create(runtime, scope), node->body);
    for (const struct node *filter = node->items; filter; filter = filter->next)
        value = apply_builtin(runtime, scope, filter, value);
    return value;
}

static struct value evaluate_slice(struct runtime *runtime, struct scope *scope, const struct node *node,
                                   struct value subject)
{
    const struct value start = evaluate(runtime, scope, node->items);
    const struct value stop = evaluate(runtime, scope, node->items->next);
    return value_slice(runtime, subject, start, stop, evaluate(runtime, scope, node->items->next->next));
}

static struct value evaluate_comparison(struct runtime *runtime, struct scope *scope, const struct node *node,
                                        struct value left)
{
    for (const struct node *link = node->items; link; link = link->next) {
        const struct value right = evaluate(runtime, scope, link->operand);
        if (!value_is_true(operator_apply(runtime, link->operation, left, right)))
            return value_boolean(false);
        left = right;
    }
    return value_boolean(true);
}

static struct value evaluate_conditional(struct runtime *runtime, struct scope *scope,
                                         const struct node *node)
{
    if (value_is_true(evaluate(runtime, scope, node->condition)))
        return evaluate(runtime, scope, node->subject);
    return node->otherwise ? evaluate(runtime, scope, node->otherwise) : UNDEFINED;
}

/* The expressions that begin by evaluating their subject. */
static struct value evaluate_with_subject(struct runtime *runtime, struct scope *scope,
                                          const struct node *node)
{
    const struct value subject = evaluate(runtime, scope, node->subject);
    switch (node->kind) {
    case NODE_ATTRIBUTE: return value_attribute(runtime, subject, node->name);
    case NODE_SUBSCRIPT: return value_subscript(runtime, subject, evaluate(runtime, scope, node->operand));
    case NODE_SLICE: return evaluate_slice(runtime, scope, node, subject);
    case NODE_CALL: return evaluate_call(runtime, scope, node, subject);
    case NODE_BUILTIN: return apply_builtin(runtime, scope, node, subject);
    case NODE_SIGN:
        return value_is_number(subject) ? operator_apply(runtime, OPERATOR_MULTIPLY, subject, node->value)
                                        : value_refuse(runtime, subject, "a sign");
    case NODE_NOT: return value_boolean(!value_is_true(subject));
    case NODE_AND: return value_is_true(subject) ? evaluate(runtime, scope, node->operand) : subject;
    case NODE_OR: return value_is_true(subject) ? subject : evaluate(runtime, scope, node->operand);
    case NODE_OPERATION:
        return operator_apply(runtime, node->operation, subject, evaluate(runtime, scope, node->operand));
    case NODE_COMPARISON: return evaluate_comparison(runtime, scope, node, subject);
    default: UNREACHABLE();
    }
}

static struct value evaluate_node(struct runtime *runtime, struct scope *scope, const struct node *node)
{
    switch (node->kind) {
    case NODE_CONSTANT: return node->value;
    case NODE_VARIABLE: return look_up(runtime, scope, node);
    case NODE_LIST: return value_sequence(VALUE_LIST, evaluate_each(runtime, scope, node->items).positional);
    case NODE_TUPLE:
        return value_sequence(VALUE_TUPLE, evaluate_each(runtime, scope, node->items).positional);
    case NODE_DICT: return evaluate_dict(runtime, scope, node);
    case NODE_CONDITIONAL: return evaluate_conditional(runtime, scope, node);
    case NODE_CAPTURE: return evaluate_capture(runtime, scope, node);
    case NODE_LACKING: return fail_for_lack(runtime, node);
    default: return evaluate_with_subject(runtime, scope, node);
    }
}

struct value evaluate(struct runtime *runtime, struct scope *scope, const struct node *expression)
{
    if (!runtime_enter(runtime)) return UNDEFINED;
    const struct value value = evaluate_node(runtime, scope, expression);
    runtime_leave(runtime);
    return value;
}
