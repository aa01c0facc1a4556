#include "router/http/errors.h"

#include "common/json.h"
#include "common/request_fields.h"
#include "router/request/validate.h"

static const struct {
    int status;
    const char *type, *code;
} kinds[] = {
    [ERROR_INVALID] = {400, "invalid_request_error", "invalid_value"},
    [ERROR_NOT_FOUND] = {404, "invalid_request_error", "not_found"},
    [ERROR_PRECONDITION] = {409, "invalid_request_error", "other_fingerprint"},
    [ERROR_UNSUPPORTED] = {400, "invalid_request_error", "unsupported_parameter"},
    [ERROR_UNAVAILABLE] = {503, "server_error", "unavailable"},
    [ERROR_EXHAUSTED] = {429, "rate_limit_error", "rate_limit_exceeded"},
    [ERROR_INTERNAL] = {500, "server_error", "internal"},
};

/* Paths that the table of fields lacks. */
static const struct renaming other_paths[] = {
    {"prompt.chat:", "messages:"},
    {"prompt.text:", "prompt:"},
    {"prompt.token_ids:", "prompt:"},
    {"prediction.text:", "prediction:"},
    {"prompt.chat.messages[].tool_calls[].arguments_json", "messages[].tool_calls[].function.arguments"},
    {"prompt.chat.messages[].tool_calls[].name", "messages[].tool_calls[].function.name"},
    {"constraint.json_schema", "response_format.json_schema.schema"},
    {"constraint.json_object", "response_format"},
    {"constraint.fixed_whitespace", "structured_outputs.disable_any_whitespace"},
    {"constraint: not supported", "constraint: not supported; send response_format"}, /* A body's member. */
    {"constraint:", "response_format:"},
    {"tools.functions[].name", "tools[].function.name"},
    {"tools.functions[].description", "tools[].function.description"},
    {"tools.functions[].parameters_json", "tools[].function.parameters"},
    {"tools.functions[].strict", "tools[].function.strict"},
    {"tools.functions[].definition_json", "tools[]"},
    {"tools.functions", "tools"},
    {"tools.choice", "tool_choice"},
    {"tools.required_name", "tool_choice"},
    {"tools.allowed_names", "tool_choice"},
    {"tools.parallel_calls", "parallel_tool_calls"},
    {0},
};

int error_status(const struct error *err)
{
    return kinds[err->kind].status;
}

struct retry_header retry_header(int status)
{
    enum { REQUEST_TIMEOUT = 408 };
    const bool may_pass = status == kinds[ERROR_UNAVAILABLE].status || status == REQUEST_TIMEOUT;
    return may_pass ? (struct retry_header){"Retry-After", "1"}
                    : (struct retry_header){"X-Should-Retry", "false"};
}

/* How many of the first bytes of `message` the pattern stands for; 0 if it does not fit. */
static size_t match_pattern(const char *message, const char *pattern)
{
    size_t size = 0;
    for (; *pattern; pattern++) {
        if (message[size++] != *pattern) return 0;
        if (*pattern == '[') size += strspn(message + size, "0123456789");
    }
    return size;
}

static void append_with_indices(struct buffer *out, const char *pattern, const char *message)
{
    for (; *pattern; pattern++) {
        buffer_append_byte(out, *pattern);
        if (*pattern != '[') continue;
        message += strcspn(message, "[") + 1;
        buffer_append(out, (struct span){message, strspn(message, "0123456789")});
    }
}

static bool append_by_renamings(struct buffer *out, const char *message, const struct renaming *renamings)
{
    for (const struct renaming *renaming = renamings; renaming->from; renaming++) {
        const size_t size = match_pattern(message, renaming->from);
        if (size == 0) continue;
        append_with_indices(out, renaming->to, message);
        buffer_append_string(out, message + size);
        return true;
    }
    return false;
}

bool error_rename(struct error *err, const struct renaming *renamings)
{
    struct buffer renamed = {0};
    const bool fits = append_by_renamings(&renamed, err->message, renamings);
    if (fits) error_set(err, err->kind, "%s", renamed.data);
    buffer_free(&renamed);
    return fits;
}

static void append_renamed(struct buffer *out, const char *message)
{
    if (append_by_renamings(out, message, other_paths)) return;
    const struct request_field *field = request_field_at(span_of(message));
    if (field) buffer_append_string(out, field->name);
    buffer_append_string(out, message + (field ? strlen(field->path) : 0));
}

void error_name_for_http(struct error *err)
{
    struct buffer renamed = {0};
    append_renamed(&renamed, err->message);
    error_set(err, err->kind, "%s", renamed.data);
    buffer_free(&renamed);
}

static const char *error_code(const struct error *err, struct span path, struct span rest)
{
    if (span_starts_with(rest, span_of(": " CONTEXT_EXCEEDED))) return "context_length_exceeded";
    if (err->kind == ERROR_NOT_FOUND && span_is(path, "model")) return "model_not_found";
    if (err->kind == ERROR_PRECONDITION && span_is(path, "model")) return "other_kind_of_model";
    if (err->kind == ERROR_INVALID && span_is(path, "authorization")) return "invalid_api_key";
    return kinds[err->kind].code;
}

void write_error(struct buffer *out, const struct error *err)
{
    struct buffer message = {0};
    append_renamed(&message, err->message);
    const struct span path = {message.data, strcspn(message.data, ": /")};
    const bool names_field = path.size > 0 && message.data[path.size] == ':';

    buffer_append_string(out, "{\"error\":{\"message\":");
    json_write_string(out, buffer_span(&message));
    buffer_printf(out, ",\"type\":\"%s\",\"param\":", kinds[err->kind].type);
    if (names_field)
        json_write_string(out, path);
    else
        buffer_append_string(out, "null");
    buffer_printf(out, ",\"code\":\"%s\"}}",
                  error_code(err, path, span_from(buffer_span(&message), path.size)));
    buffer_free(&message);
}
