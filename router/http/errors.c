#include "router/http/errors.h"

#include "common/json.h"
#include "common/numbers.h"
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
    [ERROR_INTERNAL] = {500, "server_error", "internal"},
};

/* Paths that the table of fields lacks. */
static const char *const renamings[][2] = {
    {"prompt.chat", "messages"},       {"prompt.text", "prompt"}, {"prompt.token_ids", "prompt"},
    {"prediction.text", "prediction"}, {"token_ids", "tokens"},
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

static void append_renamed(struct buffer *out, struct span message)
{
    const struct request_field *field = request_field_at(message);
    const char *path = field ? field->path : "", *name = field ? field->name : "";
    for (size_t i = 0; i < COUNT_OF(renamings); i++) {
        const struct span own = span_of(renamings[i][0]);
        if (!span_starts_with(message, own) || message.data[own.size] != ':') continue;
        path = renamings[i][0];
        name = renamings[i][1];
    }
    buffer_append_string(out, name);
    buffer_append(out, span_from(message, strlen(path)));
}

static const char *error_code(const struct error *err, struct span path, struct span rest)
{
    if (span_starts_with(rest, span_of(": " CONTEXT_EXCEEDED))) return "context_length_exceeded";
    if (err->kind == ERROR_NOT_FOUND && span_is(path, "model")) return "model_not_found";
    if (err->kind == ERROR_INVALID && span_is(path, "authorization")) return "invalid_api_key";
    return kinds[err->kind].code;
}

void write_error(struct buffer *out, const struct error *err)
{
    struct buffer message = {0};
    append_renamed(&message, span_of(err->message));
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
