/* A gRPC channel to a Lockstep server, with any number of calls in flight. One thread. */
#pragma once

#include "cli/client/api.h"
#include "cli/client/options.h"
#include "cli/client/patience.h"
#include "common/message.h"

enum method { METHOD_GENERATE, METHOD_SCORE, METHOD_CLASSIFY, METHOD_TOKENIZE, METHOD_GET_MODEL };

struct connection;

/* `options` give the server and the credentials, and must outlive the result. The first call connects. */
struct connection *connection_open(const struct client_options *options, struct error *err);

/* Cancels the calls that are still in flight. */
void connection_close(struct connection *connection);

/* Ends the calls that are in flight, with no further event. */
void connection_cancel_calls(struct connection *connection);

enum reach connection_reach(const struct connection *connection);

/* Later calls of Generate and Score ask for this fingerprint, unless they name one; an empty one lets them
 * take any. A server with another gives ERROR_PRECONDITION. */
void connection_pin(struct connection *connection, struct span fingerprint);
struct span connection_fingerprint(const struct connection *connection);

/* What those calls name as their model, unless they name one: --model, or nothing. */
struct span connection_model(const struct connection *connection);

/* Calls GetModel for that name. No call is in flight. */
const ApiModel *connection_get_model(struct connection *connection, struct arena *arena, struct error *err);

/* Pins the fingerprint that the server has now. No call is in flight. */
bool connection_pin_current(struct connection *connection, struct error *err);

/* The request is copied. The call's responses will live in `arena`, and its events carry `tag`. */
void connection_start(struct connection *connection, enum method method, const ProtobufCMessage *request,
                      struct arena *arena, void *tag);

struct call_event {
    void *tag;
    const ProtobufCMessage *response; /* NULL when the call has ended. */
};

/* Waits for the next event of any call; one must be in flight. Returns false if that call ended in a
 * failure, and sets the tag then too. A server that is absent, busy or lost gives ERROR_UNAVAILABLE.
 * So does a limit of the caller's, after which a call that starts alone first waits as long as the server
 * asked; if that is longer than --resume-seconds, it gives ERROR_EXHAUSTED. */
bool connection_next(struct connection *connection, struct call_event *event, struct error *err);

/* Makes a call that has one response, while no other is in flight. Waits for a server that is lost or busy.
 */
const void *connection_ask(struct connection *connection, enum method method, const ProtobufCMessage *request,
                           struct arena *arena, struct error *err);
