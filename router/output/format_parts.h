/* What a loaded format holds, for the files that implement format.h. docs/tools.md describes a definition. */
#pragma once

#include "router/grammar/schema.h"
#include "router/output/format_cache.h"

struct output_format {
    const char *name;
    struct response_template *template;
    bool is_foreign; /* The template is the model's or the user's, and not the definition's. */
    struct buffer identity, folder_template;

    /* The definition owns the next three. Each is NULL if no grammar can spell that part. */
    struct json_object *definition;
    struct json_object *reasoning, *calls, *answer_open;
    bool opens_reasoning; /* Whether the model may begin a turn with it. */

    struct schema_token *tokens; /* The control tokens in those three. */
    size_t token_count, token_capacity;

    struct turn_cache *turns;
};

static inline bool is_blank(struct span text)
{
    for (size_t i = 0; i < text.size; i++)
        if (!strchr(" \t\r\n", text.data[i])) return false;
    return true;
}

/* The definition of a built-in format, which the caller releases. Both give NULL if there is none. */
struct json_object *builtin_format_named(const char *wanted, const char **name);
struct json_object *builtin_format_of(const struct chat_template *chat, const char **name);

/* Adds the chat template's generation prompt to the start anchors of a definition. */
void format_add_anchor(struct json_object *definition, const struct tokenizer *tokenizer,
                       const struct chat_template *chat);

/* Lets a definition spell the literal markers of a response_template, where it lacks its own. */
void format_add_literals(struct json_object *definition, const struct json_object *spec);
