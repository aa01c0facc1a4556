/* Reads a prompt, as text, ids or a chat, from the JSON of any route that takes one. What that makes lives in
 * `arena`, and borrows from the JSON. */
#pragma once

#include "router/http/tool_fields.h"
#include "router/request/served_model.h"

/* The members that these functions and read_tool_members read, besides those of the table of fields. */
#define PLAIN_PROMPT_MEMBERS "prompt add_special_tokens "
#define CHAT_PROMPT_MEMBERS TOOL_MEMBERS "add_special_tokens add_generation_prompt "

/* A string, or a list of parts that hold text, which are joined by `joint`. */
bool read_content(struct json_object *content, const char *joint, struct span *text, struct arena *arena,
                  struct error *err);

/* Both add to a prompt that read_fields has filled. */
bool read_chat_prompt(struct json_object *body, const struct served_model *model,
                      Lockstep__V1__Prompt *prompt, struct arena *arena, struct error *err);
/* From a string or a list of ids. */
bool read_plain_prompt(struct json_object *value, Lockstep__V1__Prompt *prompt, struct arena *arena,
                       struct error *err);

/* Whether the body asks for what TokenizeRequest calls `bare`. */
bool read_bare(struct json_object *body, bool is_chat, bool *bare, struct error *err);
