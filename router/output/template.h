/* A response_template, as transformers defines it: the regions of a model's output, the markers around them
 * and how each is read. Once made it does not change, and any thread may use it. */
#pragma once

#include "common/json.h"
#include "router/text/chat.h"

struct response_template;

/* Both of the model's parts must outlive the result, which the caller owns. They tell which added tokens are
 * control tokens. Errors name the member at fault. */
struct response_template *response_template_create(struct json_object *spec,
                                                   const struct tokenizer *tokenizer,
                                                   const struct chat_template *chat, struct error *err);
void response_template_destroy(struct response_template *template); /* NULL is ignored. */

bool response_template_has_calls(const struct response_template *template);
bool response_template_has_reasoning(const struct response_template *template);

/* Whether the id counts in a marker only as itself, and not when other tokens spell its text. */
bool response_template_is_control(const struct response_template *template, uint32_t id);

enum turn_opening {
    OPENS_NO_TURN,      /* The prompt has no start anchor: it is no chat. */
    OPENS_TURN,         /* Nothing but white space follows the anchor. */
    OPENS_IN_REASONING, /* The prompt has opened the reasoning. */
    OPENS_IN_ANSWER,    /* It has closed the reasoning, or begun the answer. */
};

/* Where a prompt leaves the model. */
enum turn_opening response_template_opening(const struct response_template *template, const uint32_t *prompt,
                                            uint32_t count);
