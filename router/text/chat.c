#include "router/text/chat.h"

#include "common/memory.h"
#include "common/numbers.h"
#include "router/jinja/strings.h"
#include "router/text/chat_parts.h"
#include "router/text/loading.h"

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

bool chat_template_reads_tools(const struct chat_template *chat)
{
    return reads_variable(chat, "tools");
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

bool chat_template_spells(const struct chat_template *chat, struct span text)
{
    for (size_t i = 0; i < CHAT_PURPOSES; i++)
        if (marked_find(unmarked(buffer_span(&chat->files.sources[i])), text, 0) != SIZE_MAX) return true;
    return false;
}

static bool marks_structure(const struct chat_template *chat, struct span piece)
{
    const struct json_object *listed = chat->files.control_tokens;
    const struct marked word = string_trim(unmarked(piece), SIDE_BOTH);
    if (!listed) return word.size > 0 && chat_template_spells(chat, marked_span(word));
    for (size_t i = 0; i < json_object_array_length(listed); i++) {
        const struct span text = json_span(json_object_array_get_idx(listed, i));
        /* A normalizer may have put a space before the token. */
        if (text.size > 0 && (span_equal(text, piece) || span_equal(text, marked_span(word)))) return true;
    }
    return false;
}

static bool *find_control_tokens(const struct chat_template *chat)
{
    const uint32_t count = tokenizer_size(chat->tokenizer);
    bool *controls = NEW_ARRAY(bool, count);
    for (uint32_t id = 0; id < count; id++) {
        if (!tokenizer_is_added(chat->tokenizer, id)) continue;
        controls[id] = tokenizer_is_special(chat->tokenizer, id) ||
                       marks_structure(chat, tokenizer_piece(chat->tokenizer, id));
    }
    return controls;
}

bool chat_template_is_control(const struct chat_template *chat, uint32_t id)
{
    return id < tokenizer_size(chat->tokenizer) && chat->control_tokens[id];
}

void chat_template_write_listed_controls(const struct chat_template *chat, struct buffer *out)
{
    for (uint32_t id = 0; chat->files.control_tokens && id < tokenizer_size(chat->tokenizer); id++)
        if (chat->control_tokens[id]) buffer_printf(out, "%u,", id);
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
    chat->control_tokens = find_control_tokens(chat);
    chat_learn_call_style(chat);
    return chat;
}

void chat_template_destroy(struct chat_template *chat)
{
    if (!chat) return;
    for (size_t i = 0; i < CHAT_PURPOSES; i++) jinja_destroy(chat->compiled[i]);
    chat_files_free(&chat->files);
    buffer_free(&chat->identity);
    free(chat->control_tokens);
    free(chat);
}

bool chat_purpose_usable(const struct chat_template *chat, enum chat_purpose purpose, struct error *why_not)
{
    if (!chat->compiled[purpose]) *why_not = chat->why_not[purpose];
    return chat->compiled[purpose] != NULL;
}

bool chat_template_usable(const struct chat_template *chat, struct error *why_not)
{
    return chat_purpose_usable(chat, CHAT_DEFAULT, why_not);
}

bool chat_template_is_complete(const struct chat_template *chat, struct error *lacking)
{
    for (enum chat_purpose purpose = 0; purpose < CHAT_PURPOSES; purpose++) {
        if (chat->files.sources[purpose].size == 0) continue;
        if (!chat_purpose_usable(chat, purpose, lacking)) return false;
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
