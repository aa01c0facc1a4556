/* Brings the tokens that a folder's other files list or name into the "added_tokens" of its
 * tokenizer.json, with the ids and flags that AutoTokenizer gives them. */
#pragma once

#include "router/text/tokenizer_config.h"

/* Changes `file`, unless it is so malformed that loading will refuse it. Afterwards each of its added
 * tokens states its true id. `legacy_ids` is added_tokens.json, or NULL. Returns whether AutoTokenizer
 * has all of them too: a class with steps of its own forgets those that added_tokens_decoder lacks. */
bool configured_tokens_add(struct json_object *file, const struct tokenizer_config *config,
                           struct json_object *legacy_ids);

/* The id of "bos_token" or its like in such a file; negative if there is none. */
int64_t configured_token_id(const struct json_object *file, const struct tokenizer_config *config,
                            const char *name);
