/* A model's chat template. Once loaded it does not change, and any thread may use it. */
#pragma once

#include "router/text/tokenizer.h"

struct chat_template;

/* Reads chat_template.jinja, or else tokenizer_config.json. A model with no template, or with one
 * that uses a construct that the engine lacks, still loads: chat_template_usable then says why.
 * `tokenizer` must outlive the result, which the caller owns. */
struct chat_template *chat_template_load(const char *folder, const struct tokenizer *tokenizer,
                                         struct error *err);
void chat_template_destroy(struct chat_template *chat);

bool chat_template_usable(const struct chat_template *chat, struct error *why_not);

/* Whether no chat can reach a construct that the engine lacks. Names the first otherwise. */
bool chat_template_is_complete(const struct chat_template *chat, struct error *lacking);

/* Empty if the model has none. */
struct span chat_template_source(const struct chat_template *chat);

/* All that decides how a chat is rendered, for a fingerprint: every template and special token. */
struct span chat_template_identity(const struct chat_template *chat);

/* Whether the two render every chat alike, wherever their files keep the templates and the tokens that
 * those read. The error names what differs. */
bool chat_template_means_the_same(const struct chat_template *chat, const struct chat_template *other,
                                  struct error *err);

/* The spelling of "bos_token", "eos_token" and their like; empty if the model names none. */
struct span chat_template_special_token(const struct chat_template *chat, const char *name);

/* All text is valid UTF-8. */
struct chat_message {
    struct span role, content;
    /* Empty, or an object of further members for the template, such as "name". It may hold
     * "content": null, which the template then sees in place of `content`, but no other content and no
     * role. Its errors begin with "messages[INDEX]". */
    struct span members_json;
};

struct conversation {
    const struct chat_message *messages;
    size_t message_count;
    bool add_generation_prompt;
    bool continue_final_message;
    bool parse_special_tokens;  /* Within messages and arguments. The template's own always count. */
    struct span arguments_json; /* Empty, or an object of further variables. */
    int64_t time_unix_seconds;
    uint32_t token_limit; /* Both as in encode_options. */
    bool *passed_limit;
};

/* Appends the ids of the rendered conversation. */
bool chat_template_encode(const struct chat_template *chat, const struct conversation *conversation,
                          struct id_list *out, struct error *err);
