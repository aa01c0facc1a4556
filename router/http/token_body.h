/* Spells the body of /inference/v1/generate, vLLM's route from ids to ids, as a completion's, so that the two
 * give the same bits. */
#pragma once

#include "common/json.h"

/* The caller releases the result, which shares values with `body`, as `*request_id` does. */
struct json_object *completion_body_of(struct json_object *body, struct span *request_id, struct error *err);

/* For an error of that completion: names the member as `body` has it. */
void name_for_tokens(struct json_object *body, struct error *err);
