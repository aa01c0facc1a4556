/* Runs outputs through a format's grammar and its parser, without a server. Every line of input is a JSON
 * request with "folder", "format", "prompt", "ending_ids", the members of struct tools, perhaps the schema of
 * an "answer" or its "regex", and
 *
 *   "outputs", lists of ids that are followed by an ending id, or
 *   "walks", a number of random outputs, with a "seed" and "phrases", lists of ids that are tried often.
 *
 * With "only_writes" the grammar is not compiled.
 * It gets {"error"}, or {"name", "identity", "grammar", "outputs"}. Each output has "ids", the count of those
 * that the grammar "accepted", whether it "may_end" there, and its "content", "reasoning" and "calls". */
#include <stdio.h>

#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "router/grammar/matcher.h"
#include "router/grammar/schema.h"
#include "router/output/format.h"
#include "router/output/parser.h"

enum { MAX_WALK_TOKENS = 1500 };

struct trial {
    struct json_object *request;
    struct tokenizer *tokenizer;
    struct chat_template *chat;
    struct output_format *format;
    struct grammars *grammars;
    struct grammar *grammar;
    struct buffer grammar_text;
    struct id_list prompt, endings;
    struct tool *items;
    struct tools tools;
    uint64_t random;
};

static size_t length_of(const struct json_object *list)
{
    return list ? json_object_array_length(list) : 0;
}

static void read_ids(const struct json_object *list, struct id_list *ids)
{
    for (size_t i = 0; i < length_of(list); i++)
        id_list_push(ids, (uint32_t)json_object_get_int(json_object_array_get_idx(list, i)));
}

static void read_tools(struct trial *trial)
{
    const struct json_object *request = trial->request, *list = json_member(request, "tools");
    const struct span choice = json_span(json_member(request, "choice"));
    trial->items = NEW_ARRAY(struct tool, length_of(list));
    trial->tools = (struct tools){
        .items = trial->items,
        .count = (uint32_t)length_of(list),
        .choice = span_is(choice, "auto")   ? TOOLS_AUTO
                  : span_is(choice, "none") ? TOOLS_NONE
                                            : TOOLS_REQUIRED,
        .single_call = json_object_get_boolean(json_member(request, "single_call")),
    };
    for (uint32_t i = 0; i < trial->tools.count; i++) {
        const struct json_object *tool = json_object_array_get_idx(list, i);
        trial->items[i] =
            (struct tool){json_span(json_member(tool, "name")), json_span(json_member(tool, "parameters")),
                          json_object_get_boolean(json_member(tool, "strict"))};
        if (span_equal(trial->items[i].name, choice)) trial->tools.named = &trial->items[i];
    }
}

static bool load(struct trial *trial, struct error *err)
{
    const char *folder = json_span(json_member(trial->request, "folder")).data;
    const char *chosen = json_span(json_member(trial->request, "format")).data;
    read_ids(json_member(trial->request, "prompt"), &trial->prompt);
    read_ids(json_member(trial->request, "ending_ids"), &trial->endings);
    read_tools(trial);
    trial->random = json_object_get_uint64(json_member(trial->request, "seed"));
    trial->tokenizer = tokenizer_load(folder, err);
    trial->chat = trial->tokenizer ? chat_template_load(folder, trial->tokenizer, err) : NULL;
    trial->format =
        trial->chat ? output_format_load(chosen, folder, trial->tokenizer, trial->chat, err) : NULL;
    return trial->format;
}

static bool compile(struct trial *trial, struct error *err)
{
    const struct span schema = json_span(json_member(trial->request, "answer"));
    struct json_object *answer = schema.size ? schema_format(schema, (struct schema_options){0}, err)
                                             : json_object_get(json_member(trial->request, "regex"));
    if (schema.size && !answer) return false;
    const struct turn_rules rules = {
        .prompt = trial->prompt.ids,
        .prompt_count = (uint32_t)trial->prompt.count,
        .tools = &trial->tools,
        .answer = answer,
        .ending_ids = trial->endings.ids,
        .ending_count = (uint32_t)trial->endings.count,
    };
    const bool ok = output_format_grammar(trial->format, &rules, &trial->grammar_text, err);
    json_object_put(answer);
    if (!ok || trial->grammar_text.size == 0 || json_member(trial->request, "only_writes")) return ok;
    trial->grammars = grammars_create(trial->tokenizer, tokenizer_size(trial->tokenizer));
    uint32_t id;
    if (output_format_reasoning_token(trial->format, &id)) grammars_reserve_token(trial->grammars, id);
    trial->grammar = grammars_compile(trial->grammars, buffer_span(&trial->grammar_text), err);
    return trial->grammar;
}

struct parts {
    struct buffer content, reasoning, calls;
};

static void add_content(void *context, struct span text)
{
    buffer_append(&((struct parts *)context)->content, text);
}

static void add_reasoning(void *context, struct span text)
{
    buffer_append(&((struct parts *)context)->reasoning, text);
}

static void add_call(void *context, struct span name, struct span arguments_json)
{
    struct buffer *calls = &((struct parts *)context)->calls;
    buffer_append_string(calls, calls->size ? ",[" : "[");
    json_write_string(calls, name);
    buffer_append_byte(calls, ',');
    json_write_string(calls, arguments_json);
    buffer_append_byte(calls, ']');
}

static void feed(const struct trial *trial, struct output_parser *parser, const struct id_list *ids,
                 const struct output_sink *sink)
{
    struct buffer text = {0};
    for (size_t i = 0, start = 0; i <= ids->count; i++) {
        if (i < ids->count &&
            !response_template_is_control(output_format_template(trial->format), ids->ids[i]))
            continue;
        buffer_truncate(&text, 0);
        tokenizer_decode(trial->tokenizer, ids->ids + start, i - start, false, &text);
        if (text.size > 0) output_parser_add_text(parser, buffer_span(&text), sink);
        if (i < ids->count) output_parser_add_token(parser, ids->ids[i], sink);
        start = i + 1;
    }
    buffer_free(&text);
}

static void write_parts(const struct trial *trial, const struct id_list *ids, struct buffer *reply)
{
    struct parts parts = {0};
    const struct output_sink sink = {add_content, add_reasoning, add_call, &parts};
    const struct output_options options = {.constrains_answer = json_member(trial->request, "answer") ||
                                                                json_member(trial->request, "regex")};
    struct output_parser *parser =
        output_parser_create(output_format_template(trial->format), trial->prompt.ids,
                             (uint32_t)trial->prompt.count, &trial->tools, options);
    feed(trial, parser, ids, &sink);
    output_parser_end(parser, &trial->endings.ids[ids->count % trial->endings.count], false, &sink);
    output_parser_destroy(parser);
    buffer_append_string(reply, ",\"content\":");
    json_write_string(reply, buffer_span(&parts.content));
    buffer_append_string(reply, ",\"reasoning\":");
    json_write_string(reply, buffer_span(&parts.reasoning));
    buffer_printf(reply, ",\"calls\":[%s]", buffer_span(&parts.calls).data);
    buffer_free(&parts.content);
    buffer_free(&parts.reasoning);
    buffer_free(&parts.calls);
}

static struct matcher *start_matcher(const struct trial *trial)
{
    return matcher_create(trial->grammar, trial->endings.ids, (uint32_t)trial->endings.count);
}

static uint32_t accept_ids(struct matcher *matcher, const struct id_list *ids)
{
    uint32_t count = 0;
    while (count < ids->count && matcher_accept(matcher, ids->ids[count])) count++;
    return count;
}

static void write_output(const struct trial *trial, const struct id_list *ids, struct buffer *reply)
{
    struct matcher *matcher = trial->grammar ? start_matcher(trial) : NULL;
    const size_t accepted = matcher ? accept_ids(matcher, ids) : ids->count;
    const bool may_end =
        !matcher || (accepted == ids->count && matcher_accept(matcher, trial->endings.ids[0]));
    matcher_destroy(matcher);
    buffer_append_string(reply, reply->data[reply->size - 1] == '[' ? "{\"ids\":" : ",{\"ids\":");
    json_write_ids(reply, ids->ids, ids->count);
    buffer_printf(reply, ",\"accepted\":%zu,\"may_end\":%s", accepted, may_end ? "true" : "false");
    if (output_format_template(trial->format)) write_parts(trial, ids, reply);
    buffer_append_byte(reply, '}');
}

static uint32_t draw(struct trial *trial, size_t count)
{
    CHECK(count > 0);
    trial->random = trial->random * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)((trial->random >> 33) % count);
}

static bool try_phrase(struct trial *trial, struct matcher *matcher, struct id_list *ids)
{
    const struct json_object *phrases = json_member(trial->request, "phrases");
    struct id_list phrase = {0};
    read_ids(json_object_array_get_idx(phrases, draw(trial, length_of(phrases))), &phrase);
    const uint32_t accepted = accept_ids(matcher, &phrase);
    const bool fits = accepted == phrase.count;
    if (fits)
        id_list_append(ids, phrase.ids, phrase.count);
    else
        matcher_roll_back(matcher, accepted);
    id_list_free(&phrase);
    return fits;
}

/* False once it has drawn an ending id, or nothing is allowed. */
static bool take_any_token(struct trial *trial, struct matcher *matcher, struct id_list *ids)
{
    const uint32_t size = tokenizer_size(trial->tokenizer);
    uint32_t *words = NEW_ARRAY(uint32_t, DIVIDE_UP(size, 32));
    struct error err;
    bool goes_on = matcher_fill_mask(matcher, words, &err);
    const uint32_t ending = trial->endings.ids[0];
    uint32_t id = words[ending / 32] >> ending % 32 & 1 && draw(trial, 4) == 0 ? ending : draw(trial, size);
    while (goes_on && !(words[id / 32] >> id % 32 & 1)) id = draw(trial, size);
    free(words);
    for (size_t i = 0; i < trial->endings.count; i++) goes_on = goes_on && id != trial->endings.ids[i];
    if (goes_on) id_list_push(ids, id);
    return goes_on && matcher_accept(matcher, id);
}

static void walk(struct trial *trial, struct id_list *ids)
{
    struct matcher *matcher = start_matcher(trial);
    while (ids->count < MAX_WALK_TOKENS)
        if ((draw(trial, 4) == 0 || !try_phrase(trial, matcher, ids)) && !take_any_token(trial, matcher, ids))
            break;
    matcher_destroy(matcher);
}

static void write_reply(struct trial *trial, struct buffer *reply)
{
    buffer_printf(reply, "\"name\":\"%s\",\"identity\":", output_format_name(trial->format));
    json_write_string(reply, output_format_identity(trial->format));
    buffer_printf(reply, ",\"grammar\":%s,\"outputs\":[",
                  trial->grammar_text.size ? trial->grammar_text.data : "null");
    const struct json_object *outputs = json_member(trial->request, "outputs");
    const size_t walks = json_object_get_uint64(json_member(trial->request, "walks"));
    for (size_t i = 0; i < length_of(outputs) + walks; i++) {
        struct id_list ids = {0};
        if (i < length_of(outputs))
            read_ids(json_object_array_get_idx(outputs, i), &ids);
        else
            walk(trial, &ids);
        write_output(trial, &ids, reply);
        id_list_free(&ids);
    }
    buffer_append_byte(reply, ']');
}

static void end_trial(struct trial *trial)
{
    grammar_release(trial->grammar);
    if (trial->grammars) grammars_destroy(trial->grammars);
    output_format_destroy(trial->format);
    chat_template_destroy(trial->chat);
    tokenizer_destroy(trial->tokenizer);
    buffer_free(&trial->grammar_text);
    id_list_free(&trial->prompt);
    id_list_free(&trial->endings);
    free(trial->items);
    json_object_put(trial->request);
}

int main(void)
{
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        struct error err;
        struct buffer reply = {0};
        struct trial trial = {.request = json_parse_object((struct span){line, (size_t)size}, &err)};
        if (trial.request && load(&trial, &err) && compile(&trial, &err)) {
            write_reply(&trial, &reply);
        } else {
            buffer_append_string(&reply, "\"error\":");
            json_write_string(&reply, span_of(err.message));
        }
        printf("{%s}\n", reply.data);
        fflush(stdout);
        end_trial(&trial);
        buffer_free(&reply);
    }
    free(line);
    return 0;
}
