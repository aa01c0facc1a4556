/* Accepts the connections of the gRPC port on a thread of its own, ends their TLS, and passes their frames
 * through a meter to gRPC. gRPC 1.51's own listener has no limit on connections, and never accepts again
 * once it has run out of descriptors. */
#pragma once

#include <grpc/grpc.h>

#include "router/access/access.h"
#include "router/grpc/meter.h"

struct relay;

/* Listens on settings->grpc_listen, for a `server` that has been started. The arguments must outlive the
 * result. */
struct relay *relay_start(const struct settings *settings, const struct access *access, struct budget *budget,
                          grpc_server *server, struct error *err);

uint16_t relay_port(const struct relay *relay);

/* With --grpc-once-ready, connections are closed unanswered until this. Any thread. */
void relay_open(struct relay *relay);

/* What the meter has decided about the call with this ticket. Fills `err` unless it is VERDICT_NONE. Any
 * thread. */
enum verdict relay_verdict(const struct relay *relay, struct span ticket, struct error *err);

/* For tickets_renew and tickets_clear. Any thread. */
struct tickets *relay_tickets(const struct relay *relay);

/* The next two are for one thread, and only before relay_stop. */

/* Closes the port, and asks every client to make further calls elsewhere. A client that could connect again
 * would, and would take the handshake for a sign of health. */
void relay_drain(struct relay *relay);

/* After relay_drain: whether a call is open or may be on its way, or a reply is. */
bool relay_is_busy(struct relay *relay);

/* When this returns, the server gets no further connection, and may be shut down. Clients have a few seconds
 * to read what it writes last. Then their connections are closed, or gRPC would wait for a stalled one for
 * ever. */
void relay_stop(struct relay *relay);

/* After relay_stop, once the server has shut down. */
void relay_destroy(struct relay *relay);
