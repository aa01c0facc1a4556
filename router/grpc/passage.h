/* The connections of the gRPC port. Each joins a client's socket, through a meter, to our end of a pair whose
 * other end gRPC has. The relay's thread only. */
#pragma once

#include <sys/queue.h>

#include "router/access/listener.h"
#include "router/grpc/meter.h"

/* What they all share. */
struct passages {
    const struct settings *settings;
    const struct tls *tls;
    struct tickets *tickets;
    struct event_base *base;
    struct listener *listener;
    LIST_HEAD(, passage) open;
    bool stopping;
};

/* Takes over both descriptors. */
void passage_open(struct passages *all, int client, int server);

/* Sends each a GOAWAY that refuses no call, unless its age has brought it one. */
void passages_ask_to_leave(struct passages *all);

/* After that: whether a call is open or may be on its way, or a reply is. */
bool passages_are_busy(const struct passages *all);

/* Each ends once gRPC has closed it and its bytes have gone out. The last one ends the event loop. */
void passages_stop(struct passages *all);

/* Ends those that are left. */
void passages_close(struct passages *all);
