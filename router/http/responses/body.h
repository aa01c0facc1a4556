/* Spells the body of a response as that of a chat completion, but for its messages. */
#pragma once

#include "common/json.h"
#include "router/http/rope.h"

/* The caller owns the result, which shares values with `body`. Members that Responses does not define pass as
 * they are, for the chat's reader to take or to refuse. */
struct json_object *chat_body_of(struct json_object *body, struct error *err);

/* Whether a body that has passed lets the oldest turns be dropped. */
bool allows_truncation(struct json_object *body);

/* Appends the members in which a response repeats such a body, each after a comma. */
void write_settings(struct json_object *body, struct rope *out);
