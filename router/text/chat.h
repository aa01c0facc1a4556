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

bool chat_template_reads_tools(const struct chat_template *chat);

/* Whether the text stands in the source of any of its templates. */
bool chat_template_spells(const struct chat_template *chat, struct span text);

/* Whether the token is special, or an added one other than white space that a template spells, as <think> is.
 * A folder's chat_control_tokens stands for the latter. */
bool chat_template_is_control(const struct chat_template *chat, uint32_t id);

/* Appends the ids of the control tokens if the folder lists them, and else nothing. */
void chat_template_write_listed_controls(const struct chat_template *chat, struct buffer *out);

struct tool_call {
    struct span id, name, arguments_json;
};

/* All text is valid UTF-8. */
struct chat_message {
    struct span role, content;
    /* Empty, or an object of further members for the template, such as "name". It may hold
     * "content": null, which the template then sees in place of `content`, but no other content and no
     * role. Its errors begin with "messages[INDEX]". */
    struct span members_json;
    struct span reasoning, tool_call_id; /* The template sees those that are not empty. */
    const struct tool_call *calls;
    size_t call_count;
};

struct conversation {
    const struct chat_message *messages;
    size_t message_count;
    bool add_generation_prompt;
    bool continue_final_message;
    bool parse_special_tokens;  /* Within messages and arguments. The template's own always count. */
    struct span arguments_json; /* Empty, or an object of further variables. */
    struct span tools_json;     /* Empty, or a list of objects. */
    struct span reasoning_effort;
    /* Unless it is empty, it stands for all up to the end of the last assistant message. */
    struct id_list prefix;
    const struct id_list *eos_ids; /* With a prefix: what may end that message. */
    int64_t time_unix_seconds;
    uint32_t token_limit; /* Both as in encode_options. */
    bool *passed_limit;
};

/* Whether it has tools, calls, their results' ids or a prefix. Its marks then protect every control token. */
bool conversation_is_agentic(const struct conversation *conversation);

/* Appends the ids of the rendered conversation. */
bool chat_template_encode(const struct chat_template *chat, const struct conversation *conversation,
                          struct id_list *out, struct error *err);
