/* Builds a response from its request's stream, a turn at a time, and keeps its size within the limits. One
 * thread at a time. */
#pragma once

#include "router/http/exchange.h"
#include "router/http/prompts.h"

struct response;

/* `body` is the one that was sent, and `prompts` has its one request. Fails at once if the response is sure
 * to pass a limit, or if the server has no room for that much. The caller owns the result, which counts its
 * memory in the exchange's share. */
struct response *response_create(struct exchange *exchange, struct json_object *body,
                                 struct presentation shown, const struct prompts *prompts, struct error *err);

/* Takes over the stream, before the first turn. */
void response_attach(struct response *response, struct stream *stream);

/* As `build` of struct route. If a stream has begun, a failure is its last two events. */
bool response_build(struct response *response, struct turn *turn, struct error *err);

/* Cancels the request unless it has ended. */
void response_destroy(struct response *response);
