#include "cli/client/input.h"

#include <unistd.h>

#include "cli/client/options.h"
#include "common/file.h"
#include "common/utf8.h"

enum { MAX_INPUT_BYTES = 1 << 30 };

static bool is_standard_input(const char *path)
{
    return strcmp(path, "-") == 0;
}

const char *input_name(const char *path)
{
    return is_standard_input(path) ? "standard input" : path;
}

static void normalise_lines(struct buffer *text)
{
    size_t kept = 0;
    for (size_t at = 0; at < text->size; at++) {
        if (text->data[at] != '\r')
            text->data[kept++] = text->data[at];
        else if (text->data[at + 1] != '\n')
            text->data[kept++] = '\n';
    }
    buffer_truncate(text, kept > 0 && text->data[kept - 1] == '\n' ? kept - 1 : kept);
}

bool input_read_file(const char *path, struct buffer *text, struct error *err)
{
    if (!file_read_text(is_standard_input(path) ? "/dev/stdin" : path, MAX_INPUT_BYTES, text, err)) {
        err->kind = ERROR_INVALID;
        return false;
    }
    normalise_lines(text);
    return text->size > 0 || error_set(err, ERROR_INVALID, "%s: empty", input_name(path));
}

bool input_is_interactive(const struct invocation *invocation)
{
    const struct client_options *options = invocation->options;
    return invocation->parsed.operands.count == 0 && !options->file && isatty(STDIN_FILENO);
}

const char *input_path(const struct invocation *invocation)
{
    const struct client_options *options = invocation->options;
    const struct flag_texts *operands = &invocation->parsed.operands;
    if (options->file) return options->file;
    return operands->count == 0 || is_standard_input(operands->items[0]) ? "-" : NULL;
}

bool input_read(const struct invocation *invocation, struct buffer *text, struct error *err)
{
    const struct client_options *options = invocation->options;
    if (input_is_interactive(invocation))
        return error_set(err, ERROR_INVALID, "no text; give it in quotes, with --file, or through a pipe");
    if (options->file && invocation->parsed.operands.count)
        return error_set(err, ERROR_INVALID, "--file: give a file or a text, not both");
    const char *path = input_path(invocation);
    if (path) return input_read_file(path, text, err);
    buffer_append_string(text, invocation->parsed.operands.items[0]);
    if (!utf8_valid(buffer_span(text))) return error_set(err, ERROR_INVALID, "the text is not UTF-8");
    return text->size > 0 || error_set(err, ERROR_INVALID, "the text is empty");
}
