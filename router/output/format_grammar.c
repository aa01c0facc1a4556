/* The grammar of a whole turn: the reasoning, and then calls or the answer. */
#include "common/cancel.h"
#include "common/memory.h"
#include "router/grammar/bounds.h"
#include "router/output/format_pool.h"
#include "router/output/format_spelling.h"

enum { MAX_STEPS_FOR_TOOLS = 8 * SCHEMA_MAX_STEPS };

static const char no_arguments[] = "{\"type\":\"object\",\"properties\":{},\"additionalProperties\":false}";

struct turn {
    struct speller speller;
    const struct output_format *format;
    const struct tools *tools;
    enum turn_opening opening;
    const struct tool **callable; /* Those that the grammar spells. */
    uint32_t callable_count;
    uint64_t steps; /* Of converting their schemas. */
    struct rule_pool pool;
    uint32_t *arguments; /* [callable_count], as numbers of its rules. */
};

/* The field that asks for a grammar of calls, or NULL if they are free. */
static const char *enforcing_field(const struct turn_rules *rules)
{
    const struct tools *tools = rules->tools;
    if (!tools_may_be_called(tools)) return NULL;
    if (tools->choice == TOOLS_REQUIRED) return tools->named ? "tools.required_name" : "tools.choice";
    if (tools->allowed) return "tools.allowed_names";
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

static struct json_object *make_arguments(struct turn *turn, const struct tool *tool, struct error *err)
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
        .steps = &turn->steps,
    };
    const struct span schema = tool->parameters_json.size ? tool->parameters_json : span_of(no_arguments);
    struct json_object *arguments = schema_format(schema, options, err);
    if (!arguments && !tool->strict) arguments = schema_format(span_of(""), options, err);
    if (!arguments) error_prefix(err, "parameters_json: the strict tool %.*s", SPAN_EXCERPT(tool->name));
    return arguments;
}

static bool check_cost(const struct turn *turn, struct error *err)
{
    return (turn->steps <= MAX_STEPS_FOR_TOOLS && turn->pool.rules.size <= MAX_FORMAT_BYTES) ||
           error_set(err, ERROR_INVALID,
                     "tools.functions: too large or intricate to enforce: their schemas together pass the "
                     "limit of %d steps, or of %d MiB of grammar",
                     MAX_STEPS_FOR_TOOLS, MAX_FORMAT_BYTES >> 20);
}

static bool find_callable(struct turn *turn, struct error *err)
{
    const struct tools *tools = turn->tools;
    turn->callable = NEW_ARRAY(const struct tool *, tools->count);
    for (uint32_t i = 0; i < tools->count; i++)
        if (tools->named ? tools->named == &tools->items[i] : !tools->allowed || tools->allowed[i])
            turn->callable[turn->callable_count++] = &tools->items[i];
    turn->arguments = NEW_ARRAY(uint32_t, turn->callable_count);
    for (uint32_t i = 0; i < turn->callable_count; i++) {
        struct json_object *arguments = make_arguments(turn, turn->callable[i], err);
        if (!arguments) return error_within(err, "tools.functions[%td]", turn->callable[i] - tools->items);
        turn->arguments[i] = rule_pool_add(&turn->pool, json_span(json_member(arguments, "grammar")));
        json_object_put(arguments);
        if (!check_not_cancelled(err) || !check_cost(turn, err)) return false;
    }
    return true;
}

/* What the tools share is written once, so the matcher follows a single path up to the name. */
static void write_head(struct turn *turn, const struct json_object *head)
{
    struct speller *speller = &turn->speller;
    spell(speller, json_member(head, "before_name"));
    for (uint32_t i = 0; i < turn->callable_count; i++) {
        spell_syntax(speller, i > 0 ? " |" : " (");
        spell_text(speller, turn->callable[i]->name);
        spell(speller, json_member(head, "after_name"));
        buffer_printf(&speller->root, " r%u", turn->arguments[i]);
    }
    spell_syntax(speller, ")");
}

static void write_rule_of_call(struct turn *turn)
{
    struct speller *speller = &turn->speller;
    const struct json_object *calls = turn->format->calls, *heads = json_member(calls, "heads");
    spell_syntax(speller, "\ncall ::=");
    for (size_t i = 0; i < json_object_array_length(heads); i++) {
        spell_syntax(speller, i > 0 ? " |" : " (");
        write_head(turn, json_object_array_get_idx(heads, i));
    }
    spell_syntax(speller, ")");
    (json_member(calls, "close") ? spell : spell_last)(speller, json_member(calls, "tail"));
    buffer_append(&speller->other_rules, buffer_span(&turn->pool.rules));
}

static void write_calls(struct turn *turn)
{
    struct speller *speller = &turn->speller;
    const struct json_object *calls = turn->format->calls;
    spell(speller, json_member(calls, "open"));
    spell_syntax(speller, " call");
    if (json_member(calls, "separator") && !turn->tools->single_call && !turn->tools->named &&
        !spelling_ends_output(speller, json_member(calls, "tail"))) {
        spell_syntax(speller, " (");
        spell(speller, json_member(calls, "separator"));
        spell_syntax(speller, " call)*");
    }
    spell_last(speller, json_member(calls, "close"));
    write_rule_of_call(turn);
}

static void write_free_text(struct turn *turn, const char *key)
{
    struct json_object *spelling = json_member(turn->format->calls, key);
    if (spelling)
        spell(&turn->speller, spelling);
    else
        spell_free_text(&turn->speller);
}

static void write_answer_opening(struct turn *turn)
{
    const bool is_due = turn->opening == OPENS_TURN || turn->opening == OPENS_IN_REASONING;
    spell(&turn->speller, is_due ? turn->format->answer_open : NULL);
}

static void write_calls_or_answer(struct turn *turn, struct json_object *answer, struct buffer *out)
{
    struct speller *speller = &turn->speller;
    const bool may_answer =
        turn->callable_count == 0 || (turn->tools->choice != TOOLS_REQUIRED && !speller->rules->only_calls);
    buffer_append_string(out, "{\"type\":\"or\",\"elements\":[");
    if (may_answer && answer) {
        buffer_append_string(out, "{\"type\":\"sequence\",\"elements\":[");
        write_answer_opening(turn);
        spell_finish(speller, out);
        buffer_append_byte(out, ',');
        buffer_append_string(out, json_object_to_json_string_ext(answer, JSON_C_TO_STRING_NOSLASHESCAPE));
        buffer_append_string(out, turn->callable_count > 0 ? "]}," : "]}");
    } else if (may_answer) {
        write_answer_opening(turn);
        write_free_text(turn, "text");
        spell_syntax(speller, " |");
        write_free_text(turn, "preamble");
    }
    if (turn->callable_count > 0) {
        write_calls(turn);
        spell_finish(speller, out);
    }
    buffer_append_string(out, "]}");
}

static void write_reasoning(struct turn *turn)
{
    struct speller *speller = &turn->speller;
    const struct json_object *reasoning = turn->format->reasoning;
    if (turn->opening != OPENS_IN_REASONING) {
        spell(speller, NULL);
        if (turn->opening != OPENS_TURN || !turn->format->opens_reasoning) return;
        spell_syntax(speller, " |");
        spell(speller, json_member(reasoning, "before"));
        spell(speller, json_member(reasoning, "open"));
        spell(speller, json_member(reasoning, "after_open"));
    }
    spell_until(speller, json_member(reasoning, "close"));
    spell(speller, json_member(reasoning, "after"));
}

static bool write_turn(struct turn *turn, struct json_object *answer, struct buffer *out, struct error *err)
{
    struct speller *speller = &turn->speller;
    const struct output_format *format = turn->format;
    if (turn->opening == OPENS_IN_REASONING && !format->reasoning)
        return error_set(err, ERROR_UNSUPPORTED,
                         "%s: the prompt opens the reasoning, whose end this model's response_template gives "
                         "only as a pattern; start the server with --output-format and a template that has "
                         "\"close\", or one of %s",
                         answer ? "constraint" : "tools", output_format_names());
    buffer_append_string(out, "{\"type\":\"sequence\",\"elements\":[");
    write_reasoning(turn);
    spell_finish(speller, out);
    buffer_append_byte(out, ',');
    write_calls_or_answer(turn, answer, out);
    buffer_append_string(out, "]}");
    if (!speller->clash) return true;
    return error_set(err, ERROR_INVALID,
                     "stopping.token_ids: %u ends the output, but is the marker %.*s that the format %s "
                     "needs within it",
                     speller->clash->id, SPAN_EXCERPT(speller->clash->text), format->name);
}

static bool write_turn_with_calls(struct turn *turn, const struct turn_rules *rules, struct buffer *out,
                                  struct error *err)
{
    const struct turn_key key = turn_key_of(rules, turn->opening);
    if (turn_cache_find(turn->format->turns, &key, out)) return true;
    const size_t start = out->size;
    const bool ok = find_callable(turn, err) && write_turn(turn, rules->answer, out, err);
    if (ok) turn_cache_add(turn->format->turns, &key, span_from(buffer_span(out), start));
    rule_pool_free(&turn->pool);
    free(turn->arguments);
    free(turn->callable);
    return ok;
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
    struct turn turn = {
        .speller = {.format = format, .rules = rules}, .format = format, .tools = rules->tools};
    turn.opening = format->template
                       ? response_template_opening(format->template, rules->prompt, rules->prompt_count)
                       : OPENS_NO_TURN;
    if (!field) return write_turn(&turn, rules->answer, out, err);
    return check_calls(&turn, field, err) && write_turn_with_calls(&turn, rules, out, err);
}
