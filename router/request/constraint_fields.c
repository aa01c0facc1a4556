/* The message Constraint, and the one grammar that it and the tools make for an output. */
#include "common/cancel.h"
#include "common/memory.h"
#include "common/message.h"
#include "common/utf8.h"
#include "router/grammar/matcher.h"
#include "router/grammar/schema.h"
#include "router/request/fields.h"

static bool write_choice(const Lockstep__V1__Texts *choice, struct buffer *out, struct error *err)
{
    if (choice->n_texts == 0 || choice->n_texts > MAX_CONSTRAINT_CHOICES)
        return error_set(err, ERROR_INVALID, "%zu texts, but there must be 1 to %d", choice->n_texts,
                         MAX_CONSTRAINT_CHOICES);
    buffer_append_string(out, "{\"type\":\"or\",\"elements\":");
    for (size_t i = 0; i < choice->n_texts; i++) {
        const struct span text = message_span(choice->texts[i]);
        if (!utf8_valid(text)) return error_set(err, ERROR_INVALID, "text %zu is not valid UTF-8", i);
        buffer_printf(out, "%c{\"type\":\"const_string\",\"value\":", i ? ',' : '[');
        json_write_string(out, text);
        buffer_append_byte(out, '}');
    }
    buffer_append_string(out, "]}");
    return true;
}

/* Whether a line defines `start` as Lark does. */
static bool is_lark(const char *text)
{
    for (const char *line = text; line; line = strchr(line, '\n')) {
        line += strspn(line, "\n \t?!");
        if (strncmp(line, "start", strlen("start")) != 0) continue;
        line += strlen("start");
        line += strspn(line, " \t");
        if (line[0] == ':' && line[1] != ':') return true;
    }
    return false;
}

static bool write_grammar(struct span text, struct buffer *out, struct error *err)
{
    if (!utf8_valid(text)) return error_set(err, ERROR_INVALID, "not valid UTF-8");
    /* xgrammar would read no further, and say nothing. */
    if (text.size > 0 && memchr(text.data, 0, text.size))
        return error_set(err, ERROR_INVALID, "holds a NUL, which must be written as an escape");
    char *string = string_format("%.*s", (int)text.size, text.data);
    buffer_printf(out,
                  "{\"type\":\"grammar\",\"syntax\":\"%s\",\"grammar\":", is_lark(string) ? "lark" : "ebnf");
    free(string);
    json_write_string(out, text);
    buffer_append_byte(out, '}');
    return true;
}

/* Releases the format, which is NULL after a failure. */
static bool write_format(struct json_object *format, struct buffer *out)
{
    if (!format) return false;
    buffer_append_string(out, json_object_to_json_string_ext(format, JSON_C_TO_STRING_PLAIN));
    json_object_put(format);
    return true;
}

static bool write_answer_format(const Lockstep__V1__Constraint *message, struct buffer *out,
                                struct error *err)
{
    struct schema_options options = {.fixed_whitespace = message->fixed_whitespace};
    switch (message->kind_case) {
    case LOCKSTEP__V1__CONSTRAINT__KIND_JSON_OBJECT:
        options.is_object = true;
        return (message->json_object || error_set(err, ERROR_INVALID, "must be true")) &&
               write_format(schema_format(span_of(""), options, err), out);
    case LOCKSTEP__V1__CONSTRAINT__KIND_JSON_SCHEMA:
        return (message->json_schema.len > 0 || error_set(err, ERROR_INVALID, "must not be empty")) &&
               write_format(schema_format(message_span(message->json_schema), options, err), out);
    case LOCKSTEP__V1__CONSTRAINT__KIND_REGEX:
        return write_format(regex_format(message_span(message->regex), err), out);
    case LOCKSTEP__V1__CONSTRAINT__KIND_CHOICE: return write_choice(message->choice, out, err);
    default: return write_grammar(message_span(message->grammar), out, err);
    }
}

bool read_constraint(const Lockstep__V1__Constraint *message, struct request *request, struct error *err)
{
    if (!message) return true;
    /* The case of a oneof is its field's number. */
    const ProtobufCFieldDescriptor *kind =
        protobuf_c_message_descriptor_get_field(message->base.descriptor, message->kind_case);
    if (!kind) return error_set(err, ERROR_INVALID, "constraint: none of its kinds is set");
    if (protobuf_c_message_get_packed_size(&message->base) > MAX_CONSTRAINT_BYTES)
        return error_set(err, ERROR_INVALID, "constraint.%s: more than the limit of %d MiB", kind->name,
                         MAX_CONSTRAINT_BYTES >> 20);
    if (message->fixed_whitespace && message->kind_case != LOCKSTEP__V1__CONSTRAINT__KIND_JSON_OBJECT &&
        message->kind_case != LOCKSTEP__V1__CONSTRAINT__KIND_JSON_SCHEMA)
        return error_set(err, ERROR_INVALID, "constraint.fixed_whitespace: only for JSON");
    struct buffer format = {0};
    const bool ok =
        write_answer_format(message, &format, err) || error_prefix(err, "constraint.%s", kind->name);
    request->constraint = (struct constraint){kind->name, arena_copy(&request->arena, buffer_span(&format))};
    buffer_free(&format);
    return ok;
}

/* Each of these could leave no token where the grammar wants one. */
static bool check_nothing_removed(const struct served_model *model, const struct request *request,
                                  struct error *err)
{
    const char *path = NULL;
    if (request->bad_words.count > 0) path = "sampling.bad_words";
    if (request->allowed_mask.count > 0) path = "sampling.allowed_token_ids";
    if (request->sampling.min_tokens > 0) path = "sampling.min_tokens";
    if (request->ending_ids.count == 0 && model->eos_ids.count > 0) path = "stopping.ignore_eos";
    if (path)
        return error_set(err, ERROR_INVALID,
                         "%s: not with a constraint, nor with tools whose calls are enforced", path);
    return request->ending_ids.count > 0 ||
           error_set(
               err, ERROR_INVALID,
               "stopping.token_ids: a constrained output needs an id to end with, and this model names none");
}

static bool blame_grammar(const struct request *request, struct error *err)
{
    if (!request->constraint.kind) return error_prefix(err, "tools.functions");
    return error_prefix(err, "constraint.%s", request->constraint.kind);
}

static bool write_turn_format(const struct served_model *model, const struct request *request,
                              bool only_calls, struct buffer *out, struct error *err)
{
    const struct turn_rules rules = {
        .prompt = request->prompt.ids,
        .prompt_count = request->prompt.count,
        .tools = &request->tools,
        .answer = request->constraint.kind ? json_parse_object(request->constraint.format, err) : NULL,
        .ending_ids = request->ending_ids.ids,
        .ending_count = request->ending_ids.count,
        .only_calls = only_calls,
    };
    if (request->constraint.kind && !rules.answer) return blame_grammar(request, err);
    const bool ok = output_format_grammar(model->output_format, &rules, out, err);
    json_object_put(rules.answer);
    return ok;
}

static bool compile_format(const struct served_model *model, struct span format,
                           const struct request *request, struct grammar **grammar, struct error *err)
{
    if (!check_nothing_removed(model, request, err)) return false;
    *grammar = grammars_compile(model->grammars, format, err);
    return *grammar || blame_grammar(request, err);
}

static bool compile_turn(const struct served_model *model, const struct request *request, bool only_calls,
                         struct grammar **grammar, struct error *err)
{
    struct buffer format = {0};
    const bool ok = write_turn_format(model, request, only_calls, &format, err) &&
                    (format.size == 0 || compile_format(model, buffer_span(&format), request, grammar, err));
    buffer_free(&format);
    return ok;
}

static bool answer_may_look_like_a_call(const struct served_model *model, const struct request *request)
{
    const char *kind = request->constraint.kind;
    if (!kind || request->tools.count == 0 || request->tools.choice != TOOLS_AUTO) return false;
    return !span_starts_with(span_of(kind), span_of("json_")) ||
           !output_format_tells_calls_from_json(model->output_format);
}

bool compile_grammar(const struct served_model *model, struct request *request, struct error *err)
{
    if (!request->constraint.kind && request->tools.count == 0) return true;
    return compile_turn(model, request, false, &request->grammar, err) &&
           (!answer_may_look_like_a_call(model, request) ||
            compile_turn(model, request, true, &request->call_grammar, err));
}

bool check_grammar_allows(const struct request *request, struct ids tokens, const char *path,
                          struct error *err)
{
    if (!request->grammar || tokens.count == 0) return true;
    struct matcher *matcher =
        matcher_create(request->grammar, request->ending_ids.ids, request->ending_ids.count);
    uint32_t taken = 0;
    while (taken < tokens.count && !work_is_cancelled() && matcher_accept(matcher, tokens.ids[taken]))
        taken++;
    matcher_destroy(matcher);
    return check_not_cancelled(err) &&
           (taken == tokens.count ||
            error_set(err, ERROR_INVALID, "%s: id %u at index %u breaks the constraint", path,
                      tokens.ids[taken], taken));
}
