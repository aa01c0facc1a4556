/* Reads OpenAI's response_format and vLLM's structured_outputs as a Constraint, which lives in `arena` and
 * borrows from the JSON. */
#pragma once

#include "router/http/fields.h"

#define CONSTRAINT_MEMBERS "response_format structured_outputs "

/* Leaves `*constraint` NULL if the body has none. `is_of_vllm` tells that structured_outputs gave it. */
bool read_constraint_members(struct json_object *body, Lockstep__V1__Constraint **constraint,
                             bool *is_of_vllm, struct arena *arena, struct error *err);

/* Refuses the members that vLLM had before structured_outputs, and says what to send. */
bool refuse_guided_members(struct json_object *body, struct error *err);

/* For an error of a request whose constraint is vLLM's: write_error would blame response_format. Returns
 * false. */
bool blame_structured_outputs(struct error *err);
