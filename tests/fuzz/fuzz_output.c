/* The input is a response_template, the parameters of a function f, a prompt and an output. In the last two,
 * the bytes 1, 2 and 3 stand for the control tokens of model/. The output's first byte chooses the options.
 */
#include <stdlib.h>

#include "common/utf8.h"
#include "router/output/parser.h"
#include "tests/fuzz/fuzz.h"

enum { FIRST_CONTROL_ID = 266, CONTROL_COUNT = 3, DEEPER_THAN_ANY_CALL = 512 };
enum { SHOWS_SPECIAL = 1, CONSTRAINS = 2, IS_CUT = 4, HAS_ENDING = 8, HAS_NO_TOOL = 16 };

static const struct tokenizer *tokenizer;
static const struct chat_template *chat;

struct reply {
    struct buffer content, reasoning, calls;
};

static void append_checked(struct buffer *out, struct span text)
{
    CHECK(text.size > 0 && utf8_valid(text));
    buffer_append(out, text);
}

static void take_content(void *reply, struct span text)
{
    append_checked(&((struct reply *)reply)->content, text);
}

static void take_reasoning(void *reply, struct span text)
{
    append_checked(&((struct reply *)reply)->reasoning, text);
}

static void take_call(void *context, struct span name, struct span arguments_json)
{
    struct json_tokener *tokener = json_tokener_new_ex(DEEPER_THAN_ANY_CALL);
    struct json_object *arguments =
        json_tokener_parse_ex(tokener, arguments_json.data, (int)arguments_json.size);
    CHECK(json_object_is_type(arguments, json_type_object));
    CHECK(json_tokener_get_parse_end(tokener) == arguments_json.size);
    json_object_put(arguments);
    json_tokener_free(tokener);
    struct reply *reply = context;
    buffer_printf(&reply->calls, "\n%zu %zu ", reply->content.size, reply->reasoning.size);
    append_checked(&reply->calls, name);
    append_checked(&reply->calls, arguments_json);
}

static bool is_control(char byte)
{
    return byte >= 1 && byte <= CONTROL_COUNT;
}

static uint32_t control_id(char byte)
{
    return FIRST_CONTROL_ID + (uint32_t)byte - 1;
}

/* The size of the control token, or of so many characters at most. */
static size_t piece_size(struct span text, size_t characters)
{
    size_t end = 0;
    for (size_t size; end < text.size && !is_control(text.data[end]) && characters-- > 0; end += size)
        utf8_decode(span_from(text, end), &size);
    return end > 0 ? end : 1;
}

static void encode(struct span text, struct id_list *ids)
{
    struct error err;
    for (struct span piece; text.size > 0; text = span_from(text, piece.size)) {
        piece = (struct span){text.data, piece_size(text, SIZE_MAX)};
        if (is_control(piece.data[0]))
            id_list_push(ids, control_id(piece.data[0]));
        else
            CHECK(tokenizer_encode(tokenizer, piece, (struct encode_options){0}, ids, &err));
    }
}

static struct reply read_in_pieces(const struct output_parser *first, struct span text, size_t characters,
                                   uint8_t flags)
{
    struct reply reply = {0};
    const struct output_sink sink = {take_content, take_reasoning, take_call, &reply};
    struct output_parser *parser = output_parser_copy(first);
    for (struct span piece; text.size > 0; text = span_from(text, piece.size)) {
        piece = (struct span){text.data, piece_size(text, characters)};
        CHECK((is_control(piece.data[0]) ? output_parser_add_token(parser, control_id(piece.data[0]), &sink)
                                         : output_parser_add_text(parser, piece, &sink)) != PART_NONE);
    }
    const uint32_t ending = control_id(2);
    CHECK(output_parser_end(parser, flags & HAS_ENDING ? &ending : NULL, flags & IS_CUT, &sink) !=
          PART_UNDECIDED);
    output_parser_destroy(parser);
    return reply;
}

static void free_reply(struct reply *reply)
{
    buffer_free(&reply->content);
    buffer_free(&reply->reasoning);
    buffer_free(&reply->calls);
}

static void check_pieces_do_not_matter(const struct output_parser *parser, struct span text, uint8_t flags)
{
    struct reply whole = read_in_pieces(parser, text, SIZE_MAX, flags);
    for (size_t characters = 1; characters <= 5; characters += 4) {
        struct reply cut = read_in_pieces(parser, text, characters, flags);
        CHECK(span_equal(buffer_span(&cut.content), buffer_span(&whole.content)));
        CHECK(span_equal(buffer_span(&cut.reasoning), buffer_span(&whole.reasoning)));
        CHECK(span_equal(buffer_span(&cut.calls), buffer_span(&whole.calls)));
        free_reply(&cut);
    }
    free_reply(&whole);
}

static void try_template(const struct response_template *template, struct span input)
{
    const struct tool tool = {.name = span_of("f"), .parameters_json = fuzz_take_part(&input)};
    struct buffer prompt = {0}, output = {0};
    struct id_list ids = {0};
    utf8_repair(&prompt, fuzz_take_part(&input), false);
    utf8_repair(&output, span_from(input, 1), false);
    encode(buffer_span(&prompt), &ids);
    const uint8_t flags = input.size > 0 ? (uint8_t)input.data[0] : 0;
    const struct tools tools = {.items = &tool, .count = !(flags & HAS_NO_TOOL)};
    const struct output_options options = {flags & SHOWS_SPECIAL, flags & CONSTRAINS};
    CHECK(response_template_opening(template, ids.ids, (uint32_t)ids.count) <= OPENS_IN_ANSWER);
    struct output_parser *parser =
        output_parser_create(template, ids.ids, (uint32_t)ids.count, &tools, options);
    check_pieces_do_not_matter(parser, buffer_span(&output), flags);
    output_parser_destroy(parser);
    id_list_free(&ids);
    buffer_free(&prompt);
    buffer_free(&output);
}

void fuzz_one(struct span input)
{
    struct error err;
    if (!tokenizer) {
        tokenizer = tokenizer_load(MODEL_FOLDER, &err);
        CHECK(tokenizer);
        chat = chat_template_load(MODEL_FOLDER, tokenizer, &err);
        CHECK(chat && chat_template_is_control(chat, control_id(CONTROL_COUNT)));
    }
    struct json_object *spec = json_parse_object(fuzz_take_part(&input), &err);
    struct response_template *template = spec ? response_template_create(spec, tokenizer, chat, &err) : NULL;
    json_object_put(spec);
    if (template)
        try_template(template, input);
    else
        fuzz_check_refusal(&err);
    response_template_destroy(template);
}
