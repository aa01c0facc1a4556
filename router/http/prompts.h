/* Turns the body of a completion or a chat completion into one request for each of its prompts. What the
 * prompts have in common is checked, tokenized and stored once. For the task pool. */
#pragma once

#include "common/settings.h"
#include "router/http/parameters.h"
#include "router/request/request.h"

struct prompt {
    struct request *request; /* Whoever takes it over sets this to NULL. */
    struct span text;        /* Within the body. It has no data unless the request runs all of this text. */
};

/* A zeroed one is empty. */
struct prompts {
    struct prompt *items;
    uint32_t count;
    struct buffer replay_json; /* The members, each after a comma, that a client needs to ask for the same. */
};

/* Fills `shown`, which knows `is_chat` and `is_tokens`. It ends early if the work is cancelled. The caller
 * frees `prompts`, after a failure too. */
bool prompts_read(struct prompts *prompts, struct json_object *body, const struct served_model *model,
                  const struct settings *settings, struct presentation *shown, struct error *err);
void prompts_free(struct prompts *prompts);
