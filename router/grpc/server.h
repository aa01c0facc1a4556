/* The gRPC front end, on a thread of its own: the inference service, health and reflection. */
#pragma once

#include "router/access/access.h"
#include "router/engine/engine.h"
#include "router/request/task_pool.h"

struct rpc_server;

/* Listens on settings->grpc_listen. The arguments must outlive the result. `spool` may be NULL. */
struct rpc_server *rpc_server_start(const struct settings *settings, const struct access *access,
                                    struct engine *engine, struct spool *spool, struct task_pool *tasks,
                                    struct error *err);

/* Differs from the settings' if they asked for port 0. */
uint16_t rpc_server_port(const struct rpc_server *server);

/* Tells it that the model has loaded, for --grpc-once-ready. */
void rpc_server_open(struct rpc_server *server);

/* Takes no further connection, and sends GOAWAY on the others, whose calls are still served. This and what
 * follows are for the thread that stops the server. */
void rpc_server_drain(struct rpc_server *server);

/* After that: whether a call for inference is open or may be on its way, or a reply is. */
bool rpc_server_is_busy(struct rpc_server *server);

/* Gives open calls a moment to send what they have, then cancels them and waits for their tasks. */
void rpc_server_stop(struct rpc_server *server);
