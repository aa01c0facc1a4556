/* Hands a reply to its socket a piece at a time, and counts what the client has yet to read. libevent would
 * take it whole, but over TLS it then writes to one socket for as long as that keeps up, and it frees what
 * is left on the thread that all connections share. The server's thread only, unless it says otherwise. */
#pragma once

#include <event2/http.h>

#include "common/error.h"
#include "router/http/rope.h"
#include "router/request/memory_budget.h"

/* With more than this unsent, a stream is backed up. */
enum { PIECE_BYTES = 256 << 10 };

struct outlet {
    struct evhttp_request *request; /* NULL once the client has gone. */
    struct evbuffer *unsent;
    struct reply_share share;
    void (*on_room)(void *context); /* A stream's client has read all that there was. */
    void *context;
    double moved_seconds; /* When the socket last took a piece. */
    bool begun, complete;
};

void outlet_init(struct outlet *outlet, struct evhttp_request *request, struct reply_share empty_share,
                 void (*on_room)(void *context), void *context);

/* Any thread, once the request is over. It may be called again. */
void outlet_free(struct outlet *outlet);

/* Both leave the rope empty. A `content_type` of NULL is JSON. The first events send the headers. */
void outlet_send_whole(struct outlet *outlet, const char *content_type, struct rope *body);
void outlet_send_events(struct outlet *outlet, struct rope *events, bool are_last);

bool outlet_is_backed_up(const struct outlet *outlet);

/* An error in OpenAI's shape, as a whole reply. A status of 0 is the one for the error's kind. */
void send_error(struct evhttp_request *request, int status, const struct error *err);
