/* Reading the members of a response's body, and naming them in errors. */
#pragma once

#include "common/json.h"

#define NOTHING_IS_STORED "; this server stores nothing, so send the whole conversation as input"

/* `words` ends with NULL. */
bool is_one_of(struct span text, const char *const *words);

/* Fails with "KEY: ..." unless the member is a string. */
bool require_text(struct json_object *object, const char *key, struct span *out, struct error *err);

/* Shares the value, unless it is absent or null. */
void copy_member(struct json_object *to, const char *to_key, struct json_object *from, const char *key);

/* For an error of the chat that a response has become. It leaves `messages[INDEX]` to input.h. */
void name_for_responses(struct error *err);

/* These read the path at the start of an error's message. Each moves past `path`, or `path[INDEX]`, if the
 * text begins with all of that. */
bool skip_path(const char **text, const char *path);
bool skip_indexed(const char **text, const char *path, size_t *index);
