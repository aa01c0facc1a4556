/* The OpenAI-compatible HTTP front end, on a thread of its own. */
#pragma once

#include "router/access/access.h"
#include "router/engine/engine.h"
#include "router/request/task_pool.h"

struct http_server;

/* Listens on settings->http_listen. The arguments must outlive the result. */
struct http_server *http_server_start(const struct settings *settings, const struct access *access,
                                      struct engine *engine, struct task_pool *tasks, struct error *err);

/* Differs from the settings' if they asked for port 0. */
uint16_t http_server_port(const struct http_server *server);

/* From now on every reply closes its connection, and new connections serve only for what needs no model.
 * Any thread. */
void http_server_drain(struct http_server *server);

/* After that: whether a request may be on its way, or a reply has yet to be made or sent in full. Any
 * thread. */
bool http_server_is_busy(const struct http_server *server);

/* Closes every connection, and waits for its own tasks. */
void http_server_stop(struct http_server *server);
