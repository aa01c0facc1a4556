/* Reads a chat's tools and the calls in its messages. What that makes lives in `arena`, and borrows from the
 * JSON. */
#pragma once

#include "router/http/fields.h"

#define TOOL_MEMBERS "tools tool_choice parallel_tool_calls "

/* Leaves `*tools` NULL if the body neither has nor names a tool, and demands no call. */
bool read_tool_members(struct json_object *body, Lockstep__V1__Tools **tools, struct arena *arena,
                       struct error *err);

/* From the member "tool_calls" of `object`, if it has any. */
bool read_past_calls(struct json_object *object, Lockstep__V1__ChatMessage *message, struct arena *arena,
                     struct error *err);
