/* The grammar of a whole turn: the reasoning, and then calls or the answer. */
#include "common/memory.h"
#include "router/output/format_spelling.h"

static const char no_arguments[] = "{\"type\":\"object\",\"properties\":{},\"additionalProperties\":false}";

struct turn {
    struct speller speller;
    const struct output_format *format;
    const struct tools *tools;
    enum turn_opening opening;
    const struct tool *callable; /* Those that the grammar spells. */
    uint32_t callable_count;
    struct json_object **arguments; /* [callable_count] */
};

/* The field that asks for a grammar of calls, or NULL if they are free. */
static const char *enforcing_field(const struct turn_rules *rules)
{
    const struct tools *tools = rules->tools;
    if (!tools_may_be_called(tools)) return NULL;
    if (tools->choice == TOOLS_REQUIRED) return tools->named ? "tools.required_name" : "tools.choice";
    if (tools->single_call) return "tools.parallel_calls";
    for (uint32_t i = 0; i < tools->count; i++)
        if (tools->items[i].strict) return "tools.functions";
    return rules->answer ? "tools.functions" : NULL;
}

static bool check_calls(const struct turn *turn, const char *field, struct error *err)
{
    const struct output_format *format = turn->format;
    if (!format->calls)
        return error_set(err, ERROR_UNSUPPORTED,
                         "%s: calls cannot be enforced (required, a named or strict tool, a single call, or "
                         "a constraint), since no grammar is known for this model's response_template; start "
                         "the server with --output-format and one of %s",
                         field, output_format_names());
    if (turn->opening == OPENS_IN_ANSWER && turn->tools->choice == TOOLS_REQUIRED &&
        json_member(format->calls, "opens_turn"))
        return error_set(err, ERROR_INVALID,
                         "%s: a call in the format %s must open its turn, which the prompt has begun", field,
                         format->name);
    return true;
}

/* Formats write a name without escapes, and end it with one of these. */
static bool can_be_spelled(struct span name)
{
    for (size_t i = 0; i < name.size; i++)
        if ((unsigned char)name.data[i] <= ' ' || strchr("\"\\<>[{", name.data[i])) return false;
    return name.size > 0;
}

static struct json_object *make_arguments(const struct turn *turn, const struct tool *tool, struct error *err)
{
    if (!can_be_spelled(tool->name)) {
        error_set(err, ERROR_INVALID, "name: \"%.*s\" cannot be written in a call", SPAN_EXCERPT(tool->name));
        return NULL;
    }
    const struct schema_options options = {
        .style = json_object_get_string(json_member(turn->format->calls, "style")),
        .tokens = turn->format->tokens,
        .token_count = turn->format->token_count,
        .is_object = true,
    };
    const struct span schema = tool->parameters_json.size ? tool->parameters_json : span_of(no_arguments);
    struct json_object *arguments = schema_format(schema, options, err);
    if (!arguments && !tool->strict) arguments = schema_format(span_of(""), options, err);
    if (!arguments) error_prefix(err, "parameters_json: the strict tool %.*s", SPAN_EXCERPT(tool->name));
    return arguments;
}

static bool find_callable(struct turn *turn, struct error *err)
{
    const struct tools *tools = turn->tools;
    turn->callable = tools->named ? tools->named : tools->items;
    turn->callable_count = tools->named ? 1 : tools->count;
    turn->arguments = NEW_ARRAY(struct json_object *, turn->callable_count);
    for (uint32_t i = 0; i < turn->callable_count; i++) {
        turn->arguments[i] = make_arguments(turn, &turn->callable[i], err);
        if (!turn->arguments[i])
            return error_within(err, "tools.functions[%td]", &turn->callable[i] - tools->items);
    }
    return true;
}

/* What the tools share is written once, so the matcher follows a single path up to the name. */
static void write_head(struct turn *turn, const struct json_object *head)
{
    struct speller *speller = &turn->speller;
    spell_begin(speller, "sequence");
    spell(speller, json_member(head, "before_name"));
    spell_begin(speller, "or");
    for (uint32_t i = 0; i < turn->callable_count; i++) {
        spell_begin(speller, "sequence");
        spell_text(speller, turn->callable[i].name);
        spell(speller, json_member(head, "after_name"));
        spell_json(speller, turn->arguments[i]);
        spell_end(speller);
    }
    spell_end(speller);
    spell_end(speller);
}

static void write_calls(struct turn *turn)
{
    struct speller *speller = &turn->speller;
    const struct json_object *calls = turn->format->calls, *heads = json_member(calls, "heads");
    struct json_object *tail = json_member(calls, "tail"), *close = json_member(calls, "close");
    const bool repeats = json_member(calls, "separator") && !turn->tools->single_call &&
                         !turn->tools->named && !spelling_ends_output(speller, tail);
    spell_begin(speller, "sequence");
    spell(speller, json_member(calls, "open"));
    if (repeats) spell_begin_repeats(speller, json_span(json_member(calls, "separator")));
    spell_begin(speller, "or");
    for (size_t i = 0; i < json_object_array_length(heads); i++)
        write_head(turn, json_object_array_get_idx(heads, i));
    spell_end(speller);
    (close ? spell : spell_last)(speller, tail);
    if (repeats) spell_end_repeats(speller);
    if (close) spell_last(speller, close);
    spell_end(speller);
}

static void write_free_text(struct turn *turn, const char *key)
{
    struct json_object *spelling = json_member(turn->format->calls, key);
    if (spelling)
        spell(&turn->speller, spelling);
    else
        spell_free_text(&turn->speller);
}

static void write_answer(struct turn *turn, struct json_object *answer)
{
    struct speller *speller = &turn->speller;
    spell_begin(speller, "sequence");
    if (turn->opening == OPENS_TURN || turn->opening == OPENS_IN_REASONING)
        spell(speller, turn->format->answer_open);
    if (answer)
        spell_json(speller, answer);
    else
        write_free_text(turn, "text");
    spell_end(speller);
}

static void write_calls_or_answer(struct turn *turn, struct json_object *answer)
{
    struct speller *speller = &turn->speller;
    const bool may_answer = turn->callable_count == 0 || turn->tools->choice != TOOLS_REQUIRED;
    spell_begin(speller, "or");
    if (may_answer) write_answer(turn, answer);
    if (turn->callable_count > 0) {
        spell_begin(speller, "sequence");
        if (may_answer && !answer) write_free_text(turn, "preamble");
        write_calls(turn);
        spell_end(speller);
    }
    spell_end(speller);
}

static void write_rest_of_reasoning(struct speller *speller, const struct json_object *reasoning)
{
    spell_until(speller, json_member(reasoning, "close"));
    spell(speller, json_member(reasoning, "after"));
}

static void write_optional_reasoning(struct speller *speller, const struct json_object *reasoning)
{
    spell_begin(speller, "or");
    spell(speller, NULL);
    spell_begin(speller, "sequence");
    spell(speller, json_member(reasoning, "before"));
    spell(speller, json_member(reasoning, "open"));
    spell(speller, json_member(reasoning, "after_open"));
    write_rest_of_reasoning(speller, reasoning);
    spell_end(speller);
    spell_end(speller);
}

static bool write_turn(struct turn *turn, struct json_object *answer, struct error *err)
{
    struct speller *speller = &turn->speller;
    const struct output_format *format = turn->format;
    if (turn->opening == OPENS_IN_REASONING && !format->reasoning)
        return error_set(err, ERROR_UNSUPPORTED,
                         "%s: the prompt opens the reasoning, whose end this model's response_template gives "
                         "only as a pattern; start the server with --output-format and a template that has "
                         "\"close\", or one of %s",
                         answer ? "constraint" : "tools", output_format_names());
    spell_begin(speller, "sequence");
    if (turn->opening == OPENS_IN_REASONING) write_rest_of_reasoning(speller, format->reasoning);
    if (turn->opening == OPENS_TURN && format->opens_reasoning)
        write_optional_reasoning(speller, format->reasoning);
    write_calls_or_answer(turn, answer);
    spell_end(speller);
    if (!speller->clash) return true;
    return error_set(err, ERROR_INVALID,
                     "stopping.token_ids: %u ends the output, but is the marker %.*s that the format %s "
                     "needs within it",
                     speller->clash->id, SPAN_EXCERPT(speller->clash->text), format->name);
}

bool output_format_grammar(const struct output_format *format, const struct turn_rules *rules,
                           struct buffer *out, struct error *err)
{
    if (tools_may_be_called(rules->tools) &&
        !(format->template && response_template_has_calls(format->template)))
        return error_set(
            err, ERROR_UNSUPPORTED,
            "tools.functions: it is not known how this model writes a call (its output format is "
            "%s); start the server with --output-format and a response_template or one of %s",
            format->name, output_format_names());
    const char *field = enforcing_field(rules);
    if (!field && !rules->answer) return true;
    struct buffer text = {0};
    struct turn turn = {.speller = {format, rules, &text, NULL}, .format = format, .tools = rules->tools};
    turn.opening = format->template
                       ? response_template_opening(format->template, rules->prompt, rules->prompt_count)
                       : OPENS_NO_TURN;
    const bool ok = (!field || (check_calls(&turn, field, err) && find_callable(&turn, err))) &&
                    write_turn(&turn, rules->answer, err);
    if (ok) buffer_append(out, buffer_span(&text));
    for (uint32_t i = 0; i < turn.callable_count; i++) json_object_put(turn.arguments[i]);
    free(turn.arguments);
    buffer_free(&text);
    return ok;
}
