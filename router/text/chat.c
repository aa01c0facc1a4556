/* A client's strings are marked before the template sees them. The marks survive whatever it does to
 * them, and the tokenizer then makes no special token of a spelling that has one. */
#include "router/text/chat.h"

#include "common/memory.h"
#include "common/numbers.h"
#include "router/jinja/jinja.h"
#include "router/jinja/operators.h"
#include "router/jinja/strings.h"
#include "router/jinja/value_json.h"
#include "router/text/chat_files.h"
#include "router/text/loading.h"

/* To continue a message, transformers ends it with this, and cuts the output where it appears. */
static const char continuation_tag[] = "CONTINUE_FINAL_MESSAGE_TAG ";

struct chat_template {
    const struct tokenizer *tokenizer;
    struct chat_files files;
    struct jinja_template *compiled[CHAT_PURPOSES];
    struct error why_not[CHAT_PURPOSES]; /* Where `compiled` is NULL. */
    struct buffer identity;
};

static void compile(struct chat_template *chat, enum chat_purpose purpose)
{
    const struct span source = buffer_span(&chat->files.sources[purpose]);
    struct error *why_not = &chat->why_not[purpose];
    if (source.size == 0) {
        error_set(why_not, ERROR_INVALID, "the model has no chat template; send text or token ids instead");
        return;
    }
    chat->compiled[purpose] = jinja_compile(source, why_not);
    if (chat->compiled[purpose]) return;
    why_not->kind = ERROR_UNSUPPORTED; /* Even a syntax error is no fault of the request that meets it. */
    error_prefix(why_not, "the chat template in %s", chat->files.file_names[purpose]);
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static bool reads_variable(const struct chat_template *chat, const char *name)
{
    for (size_t i = 0; i < CHAT_PURPOSES; i++)
        if (chat->compiled[i] && jinja_mentions(chat->compiled[i], name)) return true;
    return false;
}

/* A token that no template reads counts as the files have it, so that what is inferred about it, such as
 * a class's default, moves no fingerprint. The caller releases the result. */
static struct json_object *identifying_tokens(const struct chat_template *chat)
{
    struct json_object *tokens = new_object();
    json_object_object_foreach(chat->files.written_tokens, written_name, written) {
        if (!reads_variable(chat, written_name)) set_member(tokens, written_name, json_object_get(written));
    }
    json_object_object_foreach(chat->files.special_tokens, name, seen) {
        if (reads_variable(chat, name)) set_member(tokens, name, json_object_get(seen));
    }
    return tokens;
}

static void write_identity(const struct chat_template *chat, struct buffer *out)
{
    for (size_t i = 0; i < CHAT_PURPOSES; i++) json_write_string(out, buffer_span(&chat->files.sources[i]));
    struct json_object *tokens = identifying_tokens(chat);
    const char **names = NEW_ARRAY(const char *, (size_t)json_object_object_length(tokens));
    size_t count = 0;
    json_object_object_foreach(tokens, name, spelling) {
        if (spelling) names[count++] = name;
    }
    qsort(names, count, sizeof *names, compare_names);
    for (size_t i = 0; i < count; i++) {
        json_write_string(out, span_of(names[i]));
        json_write_string(out, json_span(json_member(tokens, names[i])));
    }
    free(names);
    json_object_put(tokens);
}

struct chat_template *chat_template_load(const char *folder, const struct tokenizer *tokenizer,
                                         struct error *err)
{
    struct chat_template *chat = NEW(struct chat_template);
    chat->tokenizer = tokenizer;
    if (!chat_files_read(&chat->files, folder, err)) {
        chat_template_destroy(chat);
        return NULL;
    }
    for (enum chat_purpose purpose = 0; purpose < CHAT_PURPOSES; purpose++) compile(chat, purpose);
    write_identity(chat, &chat->identity);
    return chat;
}

void chat_template_destroy(struct chat_template *chat)
{
    if (!chat) return;
    for (size_t i = 0; i < CHAT_PURPOSES; i++) jinja_destroy(chat->compiled[i]);
    chat_files_free(&chat->files);
    buffer_free(&chat->identity);
    free(chat);
}

static bool is_usable(const struct chat_template *chat, enum chat_purpose purpose, struct error *why_not)
{
    if (!chat->compiled[purpose]) *why_not = chat->why_not[purpose];
    return chat->compiled[purpose] != NULL;
}

bool chat_template_usable(const struct chat_template *chat, struct error *why_not)
{
    return is_usable(chat, CHAT_DEFAULT, why_not);
}

bool chat_template_is_complete(const struct chat_template *chat, struct error *lacking)
{
    for (enum chat_purpose purpose = 0; purpose < CHAT_PURPOSES; purpose++) {
        if (chat->files.sources[purpose].size == 0) continue;
        if (!is_usable(chat, purpose, lacking)) return false;
        if (!jinja_is_complete(chat->compiled[purpose], lacking))
            return error_prefix(lacking, "the chat template in %s", chat->files.file_names[purpose]);
    }
    return true;
}

struct span chat_template_source(const struct chat_template *chat)
{
    return buffer_span(&chat->files.sources[CHAT_DEFAULT]);
}

struct span chat_template_identity(const struct chat_template *chat)
{
    return buffer_span(&chat->identity);
}

struct span chat_template_special_token(const struct chat_template *chat, const char *name)
{
    return json_span(json_member(chat->files.special_tokens, name));
}

/* Jinja reads every kind of line ending as \n, and drops one at the end. */
static void write_as_jinja_reads(struct span source, struct buffer *out)
{
    for (size_t at = 0; at < source.size; at++) {
        buffer_append(out, source.data[at] == '\r' ? span_of("\n") : (struct span){source.data + at, 1});
        at += span_starts_with(span_from(source, at), span_of("\r\n"));
    }
    if (out->size > 0 && out->data[out->size - 1] == '\n') buffer_truncate(out, out->size - 1);
}

static bool compare_sources(struct span first, struct span second, struct error *err)
{
    if ((first.size == 0) != (second.size == 0)) return error_set(err, ERROR_INVALID, "only one has it");
    struct buffer a = {0}, b = {0};
    write_as_jinja_reads(first, &a);
    write_as_jinja_reads(second, &b);
    size_t line = 1;
    for (size_t at = 0; at < MIN(a.size, b.size) && a.data[at] == b.data[at]; at++)
        line += a.data[at] == '\n';
    const bool agree = span_equal(buffer_span(&a), buffer_span(&b));
    buffer_free(&a);
    buffer_free(&b);
    return agree || error_set(err, ERROR_INVALID, "from line %zu on", line);
}

/* Looks at the tokens that `chat` has. */
static bool compare_read_tokens(const struct chat_template *chat, const struct chat_template *other,
                                struct error *err)
{
    json_object_object_foreach(chat->files.special_tokens, name, spelling) {
        const struct span theirs = chat_template_special_token(other, name);
        if (reads_variable(chat, name) && !span_equal(json_span(spelling), theirs))
            return error_set(err, ERROR_INVALID,
                             "it reads %.80s, which is \"%.*s\" in one and \"%.*s\" in the other", name,
                             SPAN_EXCERPT(json_span(spelling)), SPAN_EXCERPT(theirs));
    }
    return true;
}

bool chat_template_means_the_same(const struct chat_template *chat, const struct chat_template *other,
                                  struct error *err)
{
    for (enum chat_purpose purpose = 0; purpose < CHAT_PURPOSES; purpose++)
        if (!compare_sources(buffer_span(&chat->files.sources[purpose]),
                             buffer_span(&other->files.sources[purpose]), err))
            return purpose == CHAT_TOOL_USE && error_prefix(err, "tool_use");
    return compare_read_tokens(chat, other, err) && compare_read_tokens(other, chat, err);
}

/* Some templates spell a turn's token from its role, as in '<|' + role + '|>', so these stay unmarked. */
static bool is_standard_role(struct span role)
{
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool", "ipython"};
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (span_is(role, roles[i])) return true;
    return false;
}

static void add_members(struct runtime *runtime, struct dict *dict, struct json_object *json, bool is_marked)
{
    const struct value object = value_from_json(runtime, json, is_marked);
    for (size_t i = 0; !runtime->failed && i < object.dict->keys.count; i++)
        dict_set(runtime, dict, object.dict->keys.at[i], object.dict->values.at[i]);
}

static bool check_members(const struct json_object *members, bool is_continued, struct error *err)
{
    if (json_object_object_get_ex(members, "role", NULL))
        return error_set(err, ERROR_INVALID, "role cannot be set among the further members");
    if (json_member(members, "content"))
        return error_set(err, ERROR_INVALID, "content can only be null among the further members");
    return !is_continued || !json_object_object_get_ex(members, "content", NULL) ||
           error_set(err, ERROR_INVALID, "its content is null, so continue_final_message cannot apply");
}

static bool add_message(struct runtime *runtime, const struct conversation *conversation, size_t index,
                        struct items *messages)
{
    const struct chat_message *message = &conversation->messages[index];
    const bool is_marked = !conversation->parse_special_tokens;
    const bool is_continued =
        conversation->continue_final_message && index + 1 == conversation->message_count;
    struct value content = value_copy_string(runtime, message->content, is_marked);
    if (is_continued) content = operator_apply(runtime, OPERATOR_ADD, content, value_word(continuation_tag));
    struct dict members = {0};
    dict_add(runtime, &members, value_word("role"),
             value_copy_string(runtime, message->role, is_marked && !is_standard_role(message->role)));
    dict_add(runtime, &members, value_word("content"), content);
    if (message->members_json.size > 0) {
        struct json_object *further = json_parse_object(message->members_json, runtime->err);
        const bool ok = further && check_members(further, is_continued, runtime->err);
        if (ok) add_members(runtime, &members, further, is_marked);
        json_object_put(further);
        if (!ok) return error_prefix(runtime->err, "messages[%zu]", index);
    }
    items_push(runtime, messages, value_dict(runtime, members));
    return true;
}

/* False if a message is at fault. A limit that it meets fails the runtime instead. */
static bool make_variables(struct runtime *runtime, const struct chat_template *chat,
                           const struct conversation *conversation, struct json_object *arguments,
                           struct dict *variables)
{
    struct items messages = {0};
    for (size_t i = 0; i < conversation->message_count && !runtime->failed; i++)
        if (!add_message(runtime, conversation, i, &messages)) return false;
    dict_add(runtime, variables, value_word("messages"), value_sequence(VALUE_LIST, messages));
    dict_add(runtime, variables, value_word("add_generation_prompt"),
             value_boolean(conversation->add_generation_prompt));
    dict_add(runtime, variables, value_word("tools"), NONE);
    dict_add(runtime, variables, value_word("documents"), NONE);
    add_members(runtime, variables, chat->files.special_tokens, false);
    if (arguments) add_members(runtime, variables, arguments, !conversation->parse_special_tokens);
    return true;
}

static bool is_list_of_objects(const struct json_object *list)
{
    if (!json_object_is_type(list, json_type_array)) return false;
    for (size_t i = 0; i < json_object_array_length(list); i++)
        if (!json_object_is_type(json_object_array_get_idx(list, i), json_type_object)) return false;
    return true;
}

static bool check_arguments(const struct json_object *arguments, struct error *err)
{
    static const char *const reserved[] = {"messages", "add_generation_prompt", "continue_final_message",
                                           "chat_template"};
    static const char *const lists[] = {"tools", "documents"};
    for (size_t i = 0; i < COUNT_OF(reserved); i++)
        if (json_object_object_get_ex(arguments, reserved[i], NULL))
            return error_set(err, ERROR_INVALID, "%s cannot be set here", reserved[i]);
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        if (json_member(arguments, lists[i]) && !is_list_of_objects(json_member(arguments, lists[i])))
            return error_set(err, ERROR_INVALID, "%s: must be a list of objects", lists[i]);
    return true;
}

static bool read_arguments(struct span json, struct json_object **arguments, struct error *err)
{
    if (json.size == 0) return true;
    *arguments = json_parse_object(json, err);
    return (*arguments && check_arguments(*arguments, err)) || error_prefix(err, "template_arguments_json");
}

static bool cut_at_continuation(struct runtime *runtime, struct marked_buffer *text, struct span content)
{
    const struct marked whole = marked_view(text);
    const struct span tag = span_of(continuation_tag);
    const size_t at = string_find_last(runtime, whole, marked_span(string_trim(unmarked(tag), SIDE_RIGHT)));
    runtime->line = 0;
    if (at == SIZE_MAX ||
        marked_find(whole, marked_span(string_trim(unmarked(content), SIDE_BOTH)), 0) == SIZE_MAX)
        return runtime_fail(runtime,
                            "drops or changes the last message, so continue_final_message cannot apply");
    /* A template that trimmed the tag's space would have trimmed the message's too. */
    const bool keeps_spaces = span_starts_with(span_from(marked_span(whole), at), tag);
    marked_truncate(text, keeps_spaces ? at : string_trim(marked_slice(whole, 0, at), SIDE_RIGHT).size);
    return true;
}

static bool render(const struct chat_template *chat, const struct conversation *conversation,
                   struct json_object *arguments, struct marked_buffer *text, struct error *err)
{
    const bool uses_tools = json_member(arguments, "tools") && chat->files.sources[CHAT_TOOL_USE].size > 0;
    const enum chat_purpose purpose = uses_tools ? CHAT_TOOL_USE : CHAT_DEFAULT;
    if (!is_usable(chat, purpose, err)) return false;
    struct runtime runtime = {.err = err, .time_unix_seconds = conversation->time_unix_seconds};
    struct dict variables = {0};
    const bool has_variables = make_variables(&runtime, chat, conversation, arguments, &variables);
    bool ok = has_variables && jinja_render(chat->compiled[purpose], &runtime, variables, text);
    if (ok && conversation->continue_final_message)
        ok = cut_at_continuation(&runtime, text,
                                 conversation->messages[conversation->message_count - 1].content);
    arena_free(&runtime.arena);
    return ok || (has_variables && error_prefix(err, "the chat template"));
}

bool chat_template_encode(const struct chat_template *chat, const struct conversation *conversation,
                          struct id_list *out, struct error *err)
{
    if (conversation->message_count == 0) return error_set(err, ERROR_INVALID, "messages: must not be empty");
    if (conversation->continue_final_message && conversation->add_generation_prompt)
        return error_set(err, ERROR_INVALID, "continue_final_message: cannot go with a generation prompt");
    /* The template writes the BOS token, if there is to be one. */
    const struct encode_options options = {.add_special_tokens = false,
                                           .parse_special_tokens = true,
                                           .token_limit = conversation->token_limit,
                                           .passed_limit = conversation->passed_limit};
    struct json_object *arguments = NULL;
    struct marked_buffer text = {0};
    const bool ok = read_arguments(conversation->arguments_json, &arguments, err) &&
                    render(chat, conversation, arguments, &text, err) &&
                    tokenizer_encode_marked(chat->tokenizer, marked_view(&text), options, out, err);
    json_object_put(arguments);
    marked_free(&text);
    return ok;
}
