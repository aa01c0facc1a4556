/* Applies the limits on calls and on arriving bytes to the HTTP/2 frames of a connection, on their way to
 * gRPC. gRPC 1.51 cannot: it holds a message of up to 4 GiB before it looks at the size, believes a limit on
 * streams only once the client has agreed to it, and under a memory quota cancels streams at random.
 *
 * The meter reads only the nine bytes before each frame, and never answers. It refuses a call by setting
 * END_STREAM on a frame, after which gRPC drops what it has of the message, and all that follows. The call
 * learns why from its ticket, a header that the meter adds. The relay's thread only, unless it says
 * otherwise. */
#pragma once

#include <event2/buffer.h>
#include <stdint.h>

#include "common/span.h"
#include "router/access/budget.h"
#include "router/callers/caller.h"

enum { MAX_CALLS = 10000, MAX_CONNECTION_CALLS = 5000 };

/* gRPC would buffer a header of any length before it applied its own limit. */
enum { MAX_HEADER_BLOCK_BYTES = 64 << 10 };

#define TICKET_HEADER "lockstep-ticket"

enum verdict {
    VERDICT_NONE,
    VERDICT_SPARE_CONNECTION, /* The only one that leaves the call's message whole. */
    VERDICT_CONNECTION_CALLS,
    VERDICT_CALLS,
    VERDICT_TOO_LARGE,
    VERDICT_NO_BUDGET,
};

/* What the meters of all connections share. */
struct tickets;

struct tickets *tickets_create(uint32_t most_connections, struct budget *budget);
void tickets_destroy(struct tickets *tickets);

/* Any thread. What meter_set_peer was told for the call's connection, or nothing, in `name`. */
struct span ticket_peer(struct span ticket, char name[MAX_CALLER_NAME_BYTES]);

/* Any thread. It holds until the call has been answered or cancelled. */
enum verdict tickets_verdict(const struct tickets *tickets, struct span ticket);

/* Any thread. The call has taken a message, so its bytes are counted from zero again. HTTP/2's window bounds
 * what has passed of the next. */
void tickets_renew(struct tickets *tickets, struct span ticket);

/* Any thread. Turns VERDICT_SPARE_CONNECTION into VERDICT_NONE, so that the call may take its time. */
void tickets_clear(struct tickets *tickets, struct span ticket);

/* Any thread. A drain does not wait for this call. */
void tickets_excuse(struct tickets *tickets, struct span ticket);

struct meter;

struct meter *meter_create(struct tickets *tickets, bool spare_connection);
void meter_destroy(struct meter *meter);

/* Later tickets carry this name, from the client's certificate, since gRPC sees no TLS. */
void meter_set_peer(struct meter *meter, const char *name);

enum meter_state {
    METER_NEEDS_BYTES,
    METER_NEEDS_ANSWERS, /* Many refusals have yet to go out; try again after meter_pass_replies. */
    METER_BROKEN,        /* It is not HTTP/2, or a frame or a call's headers are too large. */
};

/* Both move whole frames, and leave the rest in `from`. */
enum meter_state meter_pass_requests(struct meter *meter, struct evbuffer *from, struct evbuffer *to);
void meter_pass_replies(struct meter *meter, struct evbuffer *from, struct evbuffer *to);

/* Whether the client has begun to speak HTTP/2. */
bool meter_has_preface(const struct meter *meter);

/* Whether a call has been renewed, as only an upload's is. */
bool meter_had_upload(const struct meter *meter);

/* A call whose headers are still arriving counts for neither. */
bool meter_has_calls(const struct meter *meter);
bool meter_had_calls(const struct meter *meter);

/* Whether an open call has VERDICT_NONE. */
bool meter_has_cleared_call(const struct meter *meter);

/* Whether an open call has not been excused. */
bool meter_has_awaited_call(const struct meter *meter);

/* Tells the client to make further calls on a new connection. Any that it has sent meanwhile are passed as
 * usual. Returns false if HTTP/2 allows no such frame yet; try again after meter_pass_replies. */
bool meter_write_farewell(const struct meter *meter, struct evbuffer *to);

/* Tells the client that no call after those already passed was seen, so that it may send them again. */
void meter_write_goaway(const struct meter *meter, struct evbuffer *to);
