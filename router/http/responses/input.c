#include "router/http/responses/input.h"

#include <stdlib.h>

#include "common/numbers.h"
#include "router/http/fields.h"
#include "router/http/responses/members.h"

/* What an output's items hold, and what clients add to them, that says nothing to the model. */
#define ITEM_MEMBERS "type id status logprobs token_ids provider_data "

/* The items of an assistant's turn, which make one message. */
struct assistant_turn {
    bool is_open, ends_with_message;
    uint32_t first_item;
    struct buffer text, reasoning;
    struct json_object *calls;
};

struct reader {
    struct input *input;
    struct assistant_turn turn;
    uint32_t item;
};

static struct json_object *new_text(struct span text)
{
    return json_object_new_string_len(text.data, (int)text.size);
}

static struct json_object *add_message(struct input *input, const char *role, uint32_t item)
{
    struct json_object *message = json_object_new_object();
    json_object_object_add(message, "role", json_object_new_string(role));
    json_object_array_add(input->messages, message);
    id_list_push(&input->first_items, item);
    return message;
}

/* ---- Text */

static bool append_part(struct json_object *part, struct buffer *out, struct error *err)
{
    static const char *const text_types[] = {
        "input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal", NULL};
    struct span type, text;
    if (!require_text(part, "type", &type, err)) return false;
    if (!is_one_of(type, text_types))
        return error_set(err, ERROR_UNSUPPORTED, "type: parts of type %.*s are not supported",
                         SPAN_EXCERPT(type));
    if (!require_text(part, span_is(type, "refusal") ? "refusal" : "text", &text, err)) return false;
    buffer_append(out, text);
    return true;
}

/* A string, or a list of parts, which are joined as a chat's are. */
static bool append_text(struct json_object *item, const char *key, struct buffer *out, struct error *err)
{
    struct json_object *value = json_member(item, key);
    buffer_append(out, json_span(value));
    if (json_object_is_type(value, json_type_string)) return true;
    if (!json_object_is_type(value, json_type_array))
        return error_set(err, ERROR_INVALID, "%s: must be a string or a list of parts", key);
    for (size_t i = 0; i < json_object_array_length(value); i++) {
        if (i > 0) buffer_append_byte(out, '\n');
        if (!append_part(json_object_array_get_idx(value, i), out, err))
            return error_within(err, "%s[%zu]", key, i);
    }
    return true;
}

static bool set_content(struct json_object *message, struct json_object *item, const char *key,
                        struct error *err)
{
    struct buffer text = {0};
    const bool ok = append_text(item, key, &text, err);
    json_object_object_add(message, "content", new_text(buffer_span(&text)));
    buffer_free(&text);
    return ok;
}

/* ---- An assistant's turn */

static void end_turn(struct reader *reader)
{
    struct assistant_turn *turn = &reader->turn;
    if (!turn->is_open) return;
    struct json_object *message = add_message(reader->input, "assistant", turn->first_item);
    json_object_object_add(message, "content", new_text(buffer_span(&turn->text)));
    if (turn->reasoning.size > 0)
        json_object_object_add(message, "reasoning_content", new_text(buffer_span(&turn->reasoning)));
    if (turn->calls) json_object_object_add(message, "tool_calls", turn->calls);
    buffer_free(&turn->text);
    buffer_free(&turn->reasoning);
    *turn = (struct assistant_turn){0};
}

/* No output has two messages side by side, so those are two turns. */
static struct assistant_turn *join_turn(struct reader *reader, bool is_message)
{
    struct assistant_turn *turn = &reader->turn;
    if (is_message && turn->ends_with_message) end_turn(reader);
    if (!turn->is_open) turn->first_item = reader->item;
    turn->is_open = true;
    turn->ends_with_message = is_message;
    return turn;
}

/* Some clients keep only the summary of what they were given. */
static bool read_reasoning(struct reader *reader, struct json_object *item, struct error *err)
{
    if (!refuse_other_members(item, ITEM_MEMBERS "content summary encrypted_content ", err)) return false;
    const bool has_content = !is_blank(json_member(item, "content"));
    if (!has_content && json_span(json_member(item, "encrypted_content")).size > 0)
        return error_set(err, ERROR_UNSUPPORTED, "encrypted_content: not supported; send the content");
    const char *key = has_content ? "content" : "summary";
    struct assistant_turn *turn = join_turn(reader, false);
    return is_blank(json_member(item, key)) || append_text(item, key, &turn->reasoning, err);
}

static bool read_call(struct reader *reader, struct json_object *item, struct error *err)
{
    struct span id, name, arguments;
    if (!refuse_other_members(item, ITEM_MEMBERS "call_id name arguments parsed_arguments caller ", err) ||
        !require_text(item, "call_id", &id, err) || !require_text(item, "name", &name, err) ||
        !require_text(item, "arguments", &arguments, err))
        return false;
    struct json_object *call = json_object_new_object(), *function = json_object_new_object();
    copy_member(function, "name", item, "name");
    copy_member(function, "arguments", item, "arguments");
    copy_member(call, "id", item, "call_id");
    json_object_object_add(call, "type", json_object_new_string("function"));
    json_object_object_add(call, "function", function);
    struct assistant_turn *turn = join_turn(reader, false);
    if (!turn->calls) turn->calls = json_object_new_array();
    json_object_array_add(turn->calls, call);
    return true;
}

/* ---- The other items */

static bool read_message(struct reader *reader, struct json_object *item, struct error *err)
{
    static const char *const roles[] = {"user", "assistant", "system", "developer", NULL};
    const struct span role = json_span(json_member(item, "role"));
    if (!is_one_of(role, roles))
        return error_set(err, ERROR_INVALID, "role: must be user, assistant, system or developer");
    if (!refuse_other_members(item, ITEM_MEMBERS "role content phase ", err)) return false;
    if (span_is(role, "assistant")) return append_text(item, "content", &join_turn(reader, true)->text, err);
    end_turn(reader);
    return set_content(add_message(reader->input, role.data, reader->item), item, "content", err);
}

static bool read_result(struct reader *reader, struct json_object *item, struct error *err)
{
    struct span id;
    if (!refuse_other_members(item, ITEM_MEMBERS "call_id name output caller ", err) ||
        !require_text(item, "call_id", &id, err))
        return false;
    end_turn(reader);
    struct json_object *message = add_message(reader->input, "tool", reader->item);
    copy_member(message, "tool_call_id", item, "call_id");
    copy_member(message, "name", item, "name");
    return set_content(message, item, "output", err);
}

static bool read_item(struct reader *reader, struct json_object *item, struct error *err)
{
    const bool is_reference = json_member(item, "id") && !json_member(item, "role");
    struct span type = span_of(is_reference ? "item_reference" : "message");
    if (!json_get_span(item, "type", &type, err)) return false;
    if (span_is(type, "message")) return read_message(reader, item, err);
    if (span_is(type, "reasoning")) return read_reasoning(reader, item, err);
    if (span_is(type, "function_call")) return read_call(reader, item, err);
    if (span_is(type, "function_call_output")) return read_result(reader, item, err);
    return error_set(err, ERROR_UNSUPPORTED, "type: items of type %.*s are not supported%s",
                     SPAN_EXCERPT(type), span_is(type, "item_reference") ? NOTHING_IS_STORED : "");
}

static bool read_items(struct reader *reader, struct error *err)
{
    struct json_object *given = reader->input->given;
    for (; reader->item < json_object_array_length(given); reader->item++) {
        struct json_object *item = json_object_array_get_idx(given, reader->item);
        if (!json_object_is_type(item, json_type_object))
            return error_set(err, ERROR_INVALID, "input[%u]: must be an object", reader->item);
        if (!read_item(reader, item, err)) return error_within(err, "input[%u]", reader->item);
    }
    return true;
}

bool input_read(struct input *input, struct json_object *body, struct error *err)
{
    struct span instructions = {0};
    if (!json_get_span(body, "instructions", &instructions, err)) return false;
    struct json_object *given = json_member(body, "input");
    *input = (struct input){
        .given = given, .messages = json_object_new_array(), .has_instructions = instructions.size > 0};
    if (input->has_instructions)
        copy_member(add_message(input, "system", 0), "content", body, "instructions");
    if (!given && input->has_instructions) return true;
    if (json_object_is_type(given, json_type_string)) {
        copy_member(add_message(input, "user", 0), "content", body, "input");
        return true;
    }
    if (!json_object_is_type(given, json_type_array))
        return error_set(err, ERROR_INVALID, "input: must be a string or a list of items");
    struct reader reader = {.input = input};
    const bool ok = read_items(&reader, err);
    end_turn(&reader);
    return ok;
}

void input_free(struct input *input)
{
    json_object_put(input->messages);
    id_list_free(&input->first_items);
    *input = (struct input){0};
}

/* ---- Paths */

static bool item_is(const struct input *input, size_t item, const char *type)
{
    return span_is(json_span(json_member(json_object_array_get_idx(input->given, item), "type")), type);
}

/* The item of a turn's call, counted from the turn's first item. */
static size_t find_call(const struct input *input, size_t item, size_t call)
{
    for (; item + 1 < json_object_array_length(input->given); item++)
        if (item_is(input, item, "function_call") && call-- == 0) break;
    return item;
}

void input_write_path(const struct input *input, size_t message, const char *rest, struct buffer *out)
{
    const bool is_instructions = input->has_instructions && message == 0;
    if (is_instructions || !json_object_is_type(input->given, json_type_array) ||
        message >= input->first_items.count) {
        buffer_printf(out, "%s%s", is_instructions ? "instructions" : "input", rest + strcspn(rest, ":"));
        return;
    }
    size_t item = input->first_items.ids[message], call;
    if (skip_indexed(&rest, ".tool_calls", &call)) {
        item = find_call(input, item, call);
        skip_path(&rest, ".function");
    }
    buffer_printf(out, "input[%zu]", item);
    if (skip_path(&rest, ".id") || skip_path(&rest, ".tool_call_id"))
        buffer_append_string(out, ".call_id");
    else if (item_is(input, item, "function_call_output") && skip_path(&rest, ".content"))
        buffer_append_string(out, ".output");
    buffer_append_string(out, rest);
}
