/* Lets the Python tests parse thousands of outputs without a model. Every line of input is a JSON request:
 *
 *   {"folder", "template", "prompt": ids, "tools": [{"name", "parameters_json"}],
 *    "pieces": texts and ids, "ending": id, "was_cut", "shows_special_tokens", "constrains_answer", "copies"}
 *
 * and gets one line of JSON back: {"error"}, or {"opening", "steps"}. There is a step for each piece and one
 * for the end: what it released, as ["content", text], ["reasoning", text] or ["call", name, arguments], and
 * last its part. With "copies", each piece goes to a new copy of the parser. */
#include <stdio.h>

#include "common/check.h"
#include "common/memory.h"
#include "common/utf8.h"
#include "router/output/parser.h"

/* The folder of the last request. */
struct model {
    char *folder;
    struct tokenizer *tokenizer;
    struct chat_template *chat;
};

static void unload(struct model *model)
{
    chat_template_destroy(model->chat);
    tokenizer_destroy(model->tokenizer);
    free(model->folder);
    *model = (struct model){0};
}

static bool load(struct model *model, const char *folder, struct error *err)
{
    if (model->chat && strcmp(model->folder, folder) == 0) return true;
    unload(model);
    model->folder = string_format("%s", folder);
    model->tokenizer = tokenizer_load(folder, err);
    if (model->tokenizer) model->chat = chat_template_load(folder, model->tokenizer, err);
    return model->chat;
}

static bool flag(const struct json_object *request, const char *name)
{
    return json_object_get_boolean(json_member(request, name));
}

static size_t length_of(const struct json_object *list)
{
    return list ? json_object_array_length(list) : 0;
}

static void write_text(struct buffer *reply, struct span text)
{
    CHECK(text.size > 0 && utf8_valid(text));
    buffer_append_byte(reply, ',');
    json_write_string(reply, text);
}

static void write_content(void *reply, struct span text)
{
    buffer_append_string(reply, "[\"content\"");
    write_text(reply, text);
    buffer_append_string(reply, "],");
}

static void write_reasoning(void *reply, struct span text)
{
    buffer_append_string(reply, "[\"reasoning\"");
    write_text(reply, text);
    buffer_append_string(reply, "],");
}

static void write_call(void *reply, struct span name, struct span arguments_json)
{
    buffer_append_string(reply, "[\"call\"");
    write_text(reply, name);
    write_text(reply, arguments_json);
    buffer_append_string(reply, "],");
}

static enum token_part add_piece(struct output_parser *parser, struct json_object *piece,
                                 const struct output_sink *sink)
{
    return json_object_is_type(piece, json_type_string)
               ? output_parser_add_text(parser, json_span(piece), sink)
               : output_parser_add_token(parser, (uint32_t)json_object_get_int(piece), sink);
}

/* Takes the parser. */
static void write_steps(struct output_parser *parser, const struct json_object *request, struct buffer *reply)
{
    static const char *const parts[] = {"none", "answer", "reasoning", "undecided"};
    const struct output_sink sink = {write_content, write_reasoning, write_call, reply};
    const struct json_object *pieces = json_member(request, "pieces"),
                             *ending = json_member(request, "ending");
    buffer_append_string(reply, "\"steps\": [[");
    for (size_t i = 0; i < length_of(pieces); i++) {
        if (flag(request, "copies")) {
            struct output_parser *original = parser;
            parser = output_parser_copy(original);
            output_parser_destroy(original);
        }
        buffer_printf(reply, "\"%s\"],[",
                      parts[add_piece(parser, json_object_array_get_idx(pieces, i), &sink)]);
    }
    const uint32_t id = (uint32_t)json_object_get_int(ending);
    buffer_printf(reply, "\"%s\"]]",
                  parts[output_parser_end(parser, ending ? &id : NULL, flag(request, "was_cut"), &sink)]);
    output_parser_destroy(parser);
}

static void parse(const struct response_template *template, const struct json_object *request,
                  struct buffer *reply)
{
    static const char *const openings[] = {"no turn", "turn", "reasoning", "answer"};
    const struct json_object *ids = json_member(request, "prompt"),
                             *functions = json_member(request, "tools");
    struct id_list prompt = {0};
    for (size_t i = 0; i < length_of(ids); i++)
        id_list_push(&prompt, (uint32_t)json_object_get_int(json_object_array_get_idx(ids, i)));
    struct tool *items = NEW_ARRAY(struct tool, length_of(functions));
    for (size_t i = 0; i < length_of(functions); i++) {
        const struct json_object *function = json_object_array_get_idx(functions, i);
        items[i].name = json_span(json_member(function, "name"));
        items[i].parameters_json = json_span(json_member(function, "parameters_json"));
    }
    const struct tools tools = {.items = items, .count = (uint32_t)length_of(functions)};
    const struct output_options options = {.shows_special_tokens = flag(request, "shows_special_tokens"),
                                           .constrains_answer = flag(request, "constrains_answer")};
    buffer_printf(reply, "\"opening\": \"%s\", ",
                  openings[response_template_opening(template, prompt.ids, (uint32_t)prompt.count)]);
    write_steps(output_parser_create(template, prompt.ids, (uint32_t)prompt.count, &tools, options), request,
                reply);
    free(items);
    id_list_free(&prompt);
}

static bool answer(struct model *model, const struct json_object *request, struct buffer *reply,
                   struct error *err)
{
    if (!load(model, json_span(json_member(request, "folder")).data, err)) return false;
    struct response_template *template =
        response_template_create(json_member(request, "template"), model->tokenizer, model->chat, err);
    if (!template) return false;
    parse(template, request, reply);
    response_template_destroy(template);
    return true;
}

int main(void)
{
    struct model model = {0};
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        struct error err;
        struct buffer reply = {0};
        struct json_object *request = json_parse_object((struct span){line, (size_t)size}, &err);
        if (!request || !answer(&model, request, &reply, &err)) {
            buffer_append_string(&reply, "\"error\": ");
            json_write_string(&reply, span_of(err.message));
        }
        printf("{%s}\n", reply.data);
        fflush(stdout);
        json_object_put(request);
        buffer_free(&reply);
    }
    unload(&model);
    free(line);
    return 0;
}
