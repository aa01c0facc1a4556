#include "router/http/constraint_fields.h"

#include "common/message.h"
#include "common/numbers.h"
#include "router/http/errors.h"

static void set_text(Lockstep__V1__Constraint *constraint, const char *kind, ProtobufCBinaryData text,
                     struct arena *arena)
{
    *(ProtobufCBinaryData *)message_reach(&constraint->base, kind, arena).value = text;
}

static void set_json_object(Lockstep__V1__Constraint *constraint)
{
    constraint->kind_case = LOCKSTEP__V1__CONSTRAINT__KIND_JSON_OBJECT;
    constraint->json_object = true;
}

/* ---- response_format */

/* The name and the description only label it, and it is enforced whether or not it is strict. */
static bool read_named_schema(struct json_object *named, Lockstep__V1__Constraint *constraint,
                              struct arena *arena, struct error *err)
{
    struct span label;
    bool strict;
    if (!refuse_other_members(named, "name description strict schema ", err) ||
        !json_get_span(named, "name", &label, err) || !json_get_span(named, "description", &label, err) ||
        !json_get_bool(named, "strict", &strict, err))
        return false;
    struct json_object *schema = json_member(named, "schema");
    if (!schema) return error_set(err, ERROR_INVALID, "schema: required");
    set_text(constraint, "json_schema", copy_as_text(schema, arena), arena);
    return true;
}

static bool read_format(struct json_object *format, Lockstep__V1__Constraint *constraint, struct arena *arena,
                        struct error *err)
{
    const struct span type = json_span(json_member(format, "type"));
    if (span_is(type, "json_schema")) {
        struct json_object *named = json_member(format, "json_schema");
        return refuse_other_members(format, "type json_schema ", err) &&
               check_object(named, "json_schema", err) &&
               (read_named_schema(named, constraint, arena, err) || error_within(err, "json_schema"));
    }
    if (span_is(type, "json_object"))
        set_json_object(constraint);
    else if (!span_is(type, "text"))
        return error_set(err, type.size ? ERROR_UNSUPPORTED : ERROR_INVALID,
                         "type: must be text, json_object or json_schema");
    return refuse_other_members(format, "type ", err);
}

/* ---- structured_outputs */

static bool read_choices(struct json_object *list, Lockstep__V1__Constraint *constraint, struct arena *arena,
                         struct error *err)
{
    bool are_strings = json_object_is_type(list, json_type_array);
    for (size_t i = 0; are_strings && i < json_object_array_length(list); i++)
        are_strings = json_object_is_type(json_object_array_get_idx(list, i), json_type_string);
    if (!are_strings) return error_set(err, ERROR_INVALID, "choice: must be a list of strings");
    return read_texts(list, "choice", message_reach(&constraint->base, "choice.texts", arena), arena, err);
}

static bool read_kind(struct json_object *outputs, const char *kind, Lockstep__V1__Constraint *constraint,
                      struct arena *arena, struct error *err)
{
    struct json_object *value = json_member(outputs, kind);
    struct span text = {0};
    if (strcmp(kind, "choice") == 0) return read_choices(value, constraint, arena, err);
    if (strcmp(kind, "json_object") == 0)
        set_json_object(constraint);
    else if (strcmp(kind, "json") == 0)
        set_text(constraint, "json_schema", text_or_copy(value, arena), arena);
    else if (json_get_span(outputs, kind, &text, err))
        set_text(constraint, kind, message_bytes(text), arena);
    else
        return false;
    return true;
}

static bool read_outputs(struct json_object *outputs, Lockstep__V1__Constraint *constraint,
                         struct arena *arena, struct error *err)
{
    static const char *const kinds[] = {"json", "regex", "choice", "grammar", "json_object"};
    bool any_object = false, fixed_whitespace = false;
    if (!refuse_other_members(outputs, "json regex choice grammar json_object disable_any_whitespace ",
                              err) ||
        !json_get_bool(outputs, "json_object", &any_object, err) ||
        !json_get_bool(outputs, "disable_any_whitespace", &fixed_whitespace, err))
        return false;
    constraint->fixed_whitespace = fixed_whitespace;
    const char *earlier = constraint->kind_case ? "response_format" : NULL;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (strcmp(kinds[i], "json_object") == 0 ? !any_object : !json_member(outputs, kinds[i])) continue;
        if (earlier)
            return error_set(err, ERROR_INVALID, "%s: not with %s; a request has one constraint", kinds[i],
                             earlier);
        if (!read_kind(outputs, kinds[i], constraint, arena, err)) return false;
        earlier = kinds[i];
    }
    return true;
}

bool read_constraint_members(struct json_object *body, Lockstep__V1__Constraint **constraint,
                             bool *is_of_vllm, struct arena *arena, struct error *err)
{
    struct json_object *format = given_member(body, "response_format"),
                       *outputs = given_member(body, "structured_outputs");
    if (!format && !outputs) return true;
    Lockstep__V1__Constraint *read = message_create(&lockstep__v1__constraint__descriptor, arena);
    if (format && !check_object(format, "response_format", err)) return false;
    if (format && !read_format(format, read, arena, err)) return error_within(err, "response_format");
    *is_of_vllm = outputs && !read->kind_case;
    if (outputs && !check_object(outputs, "structured_outputs", err)) return false;
    if (outputs && !read_outputs(outputs, read, arena, err)) return error_within(err, "structured_outputs");
    if (read->kind_case) *constraint = read;
    return read->kind_case || !outputs ||
           error_set(err, ERROR_INVALID,
                     "structured_outputs: needs one of json, regex, choice, grammar and json_object");
}

bool refuse_guided_members(struct json_object *body, struct error *err)
{
    static const char *const members[] = {"guided_json", "guided_regex", "guided_choice", "guided_grammar"};
    for (size_t i = 0; i < COUNT_OF(members); i++)
        if (given_member(body, members[i]))
            return error_set(err, ERROR_UNSUPPORTED,
                             "%s: not supported; send \"structured_outputs\": {\"%s\": ...}", members[i],
                             members[i] + strlen("guided_"));
    return true;
}

bool blame_structured_outputs(struct error *err)
{
    static const struct renaming renamings[] = {
        {"constraint.json_schema", "structured_outputs.json"},
        {"constraint.choice.texts", "structured_outputs.choice"},
        {"constraint", "structured_outputs"},
        {0},
    };
    if (!span_starts_with(span_of(err->message), span_of("constraint.fixed_whitespace")))
        error_rename(err, renamings);
    return false;
}
