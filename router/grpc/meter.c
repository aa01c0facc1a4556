#include "router/grpc/meter.h"

#include <arpa/inet.h>
#include <sodium.h>
#include <stdio.h>

#include "common/check.h"
#include "common/memory.h"
#include "router/request/request.h"

/* RFC 9113. The server announces no larger frame than the default. */
enum { FRAME_HEAD_BYTES = 9, MAX_FRAME_BYTES = 16384 };
enum { FRAME_DATA = 0, FRAME_HEADERS = 1, FRAME_RST_STREAM = 3, FRAME_GOAWAY = 7, FRAME_CONTINUATION = 9 };
enum { END_STREAM = 1, END_HEADERS = 4 };
static const char PREFACE[] = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

enum {
    ASSURED_CALLS = 4,      /* A connection may have these even past MAX_CALLS, so probes are answered. */
    UNANSWERED_REFUSALS = 8 /* Of a connection. They cost gRPC as much memory as any call. */
};

/* A ticket is its number, and then the name of the peer in hexadecimal. */
enum { TICKET_DIGITS = 10, MAX_PEER_DIGITS = 2 * MAX_CALLER_NAME_BYTES };

struct frame {
    uint32_t size, stream;
    uint8_t type, flags;
};

struct tickets {
    struct budget *budget;
    _Atomic(enum verdict) *verdicts; /* [count] */
    atomic_bool *renewed, *excused;  /* [count] */
    uint32_t *unused;                /* [unused_count] */
    uint32_t count, unused_count, admitted_calls;
};

struct metered_call {
    uint32_t stream, ticket;
    bool admitted, arriving;
    struct claim claim;
};

struct meter {
    struct tickets *tickets;
    struct metered_call *calls; /* By stream. */
    size_t count, capacity, admitted_calls;
    char peer_digits[MAX_PEER_DIGITS + 1];
    uint32_t last_stream;
    size_t header_bytes; /* Of the latest block of headers. */
    bool spare_connection, has_preface, owes_ticket, had_calls, had_upload;
    bool may_add_reply; /* Not before gRPC's SETTINGS, nor within a block of its headers. */
};

struct tickets *tickets_create(uint32_t most_connections, struct budget *budget)
{
    struct tickets *tickets = NEW(struct tickets);
    tickets->budget = budget;
    tickets->count = MAX_CALLS + most_connections * (ASSURED_CALLS + UNANSWERED_REFUSALS);
    tickets->verdicts = memory_allocate(tickets->count, sizeof *tickets->verdicts);
    tickets->renewed = NEW_ARRAY(atomic_bool, tickets->count);
    tickets->excused = NEW_ARRAY(atomic_bool, tickets->count);
    tickets->unused = NEW_ARRAY(uint32_t, tickets->count);
    for (uint32_t i = tickets->count; i-- > 0;) tickets->unused[tickets->unused_count++] = i;
    return tickets;
}

void tickets_destroy(struct tickets *tickets)
{
    free(tickets->verdicts);
    free(tickets->renewed);
    free(tickets->excused);
    free(tickets->unused);
    free(tickets);
}

static uint32_t ticket_number(struct span ticket)
{
    uint32_t number = 0;
    for (size_t i = 0; i < ticket.size && i < TICKET_DIGITS; i++)
        number = number * 10 + (uint32_t)(ticket.data[i] - '0');
    return number;
}

struct span ticket_peer(struct span ticket, char name[MAX_CALLER_NAME_BYTES])
{
    const struct span digits = span_from(ticket, TICKET_DIGITS);
    size_t size;
    const bool ok = sodium_hex2bin((uint8_t *)name, MAX_CALLER_NAME_BYTES, digits.data, digits.size, NULL,
                                   &size, NULL) == 0;
    return (struct span){name, ok ? size : 0};
}

enum verdict tickets_verdict(const struct tickets *tickets, struct span ticket)
{
    const uint32_t number = ticket_number(ticket);
    return number < tickets->count ? tickets->verdicts[number] : VERDICT_NONE;
}

void tickets_renew(struct tickets *tickets, struct span ticket)
{
    const uint32_t number = ticket_number(ticket);
    if (number < tickets->count) tickets->renewed[number] = true;
}

void tickets_clear(struct tickets *tickets, struct span ticket)
{
    const uint32_t number = ticket_number(ticket);
    enum verdict spare = VERDICT_SPARE_CONNECTION;
    if (number < tickets->count)
        atomic_compare_exchange_strong(&tickets->verdicts[number], &spare, VERDICT_NONE);
}

void tickets_excuse(struct tickets *tickets, struct span ticket)
{
    const uint32_t number = ticket_number(ticket);
    if (number < tickets->count) tickets->excused[number] = true;
}

struct meter *meter_create(struct tickets *tickets, bool spare_connection)
{
    struct meter *meter = NEW(struct meter);
    *meter = (struct meter){.tickets = tickets, .spare_connection = spare_connection};
    return meter;
}

void meter_set_peer(struct meter *meter, const char *name)
{
    sodium_bin2hex(meter->peer_digits, sizeof meter->peer_digits, (const uint8_t *)name, strlen(name));
}

static void close_call(struct meter *meter, struct metered_call *call)
{
    struct tickets *tickets = meter->tickets;
    claim_shrink(&call->claim, 0);
    tickets->unused[tickets->unused_count++] = call->ticket;
    tickets->admitted_calls -= call->admitted;
    meter->admitted_calls -= call->admitted;
    meter->owes_ticket &= call->stream != meter->last_stream;
    meter->count--;
    memmove(call, call + 1, (size_t)(meter->calls + meter->count - call) * sizeof *call);
}

void meter_destroy(struct meter *meter)
{
    while (meter->count > 0) close_call(meter, &meter->calls[meter->count - 1]);
    free(meter->calls);
    free(meter);
}

static int compare_stream(const void *stream, const void *call)
{
    const uint32_t wanted = *(const uint32_t *)stream, own = ((const struct metered_call *)call)->stream;
    return (wanted > own) - (wanted < own);
}

static struct metered_call *find_call(const struct meter *meter, uint32_t stream)
{
    if (meter->count == 0) return NULL;
    return bsearch(&stream, meter->calls, meter->count, sizeof *meter->calls, compare_stream);
}

static enum verdict judge_new_call(const struct meter *meter)
{
    if (meter->admitted_calls >= MAX_CONNECTION_CALLS) return VERDICT_CONNECTION_CALLS;
    if (meter->admitted_calls >= ASSURED_CALLS && meter->tickets->admitted_calls >= MAX_CALLS)
        return VERDICT_CALLS;
    return meter->spare_connection ? VERDICT_SPARE_CONNECTION : VERDICT_NONE;
}

static void open_call(struct meter *meter, struct frame *frame)
{
    struct tickets *tickets = meter->tickets;
    const enum verdict verdict = judge_new_call(meter);
    const bool admitted = verdict == VERDICT_NONE || verdict == VERDICT_SPARE_CONNECTION;
    if (!admitted) frame->flags |= END_STREAM;
    CHECK(tickets->unused_count > 0);
    const uint32_t ticket = tickets->unused[--tickets->unused_count];
    tickets->verdicts[ticket] = verdict;
    tickets->renewed[ticket] = false;
    tickets->excused[ticket] = false;
    tickets->admitted_calls += admitted;
    meter->admitted_calls += admitted;
    RESERVE(meter->calls, meter->capacity, meter->count + 1);
    meter->calls[meter->count++] =
        (struct metered_call){frame->stream, ticket, admitted, .arriving = !(frame->flags & END_STREAM),
                              .claim = {tickets->budget}};
    meter->last_stream = frame->stream;
    meter->owes_ticket = true;
}

static void charge_data(struct meter *meter, struct metered_call *call, struct frame *frame)
{
    struct error err;
    if (atomic_exchange(&meter->tickets->renewed[call->ticket], false)) {
        claim_shrink(&call->claim, 0);
        meter->had_upload = true;
    }
    const size_t bytes = FRAME_HEAD_BYTES + frame->size;
    const bool too_large = call->claim.bytes + bytes > MAX_TRANSPORT_BYTES;
    if (too_large || !claim_grow(&call->claim, bytes, &err)) {
        meter->tickets->verdicts[call->ticket] = too_large ? VERDICT_TOO_LARGE : VERDICT_NO_BUDGET;
        frame->flags |= END_STREAM;
    }
    if (frame->flags & END_STREAM) {
        call->arriving = false;
        claim_shrink(&call->claim, 0); /* The call makes its own claim for a whole message. */
    }
}

static bool peek_frame(struct evbuffer *from, struct frame *frame)
{
    uint8_t head[FRAME_HEAD_BYTES];
    if (evbuffer_copyout(from, head, sizeof head) != sizeof head) return false;
    uint32_t size_and_type, stream;
    memcpy(&size_and_type, head, 4);
    memcpy(&stream, head + 5, 4);
    *frame = (struct frame){ntohl(size_and_type) >> 8, ntohl(stream) & INT32_MAX, head[3], head[4]};
    return true;
}

static void write_head(struct evbuffer *to, struct frame frame)
{
    const uint32_t size_and_type = htonl(frame.size << 8 | frame.type), stream = htonl(frame.stream);
    uint8_t head[FRAME_HEAD_BYTES] = {[4] = frame.flags};
    memcpy(head, &size_and_type, 4);
    memcpy(head + 5, &stream, 4);
    evbuffer_add(to, head, sizeof head);
}

/* RFC 7541, 5.1 and 5.2. */
static void append_literal(struct buffer *out, const char *text)
{
    enum { SEVEN_BITS = 0x7f, MORE = 0x80 };
    size_t size = strlen(text);
    if (size >= SEVEN_BITS) {
        buffer_append_byte(out, SEVEN_BITS);
        for (size -= SEVEN_BITS; size > SEVEN_BITS; size >>= 7)
            buffer_append_byte(out, (char)(MORE | (size & SEVEN_BITS)));
    }
    buffer_append_byte(out, (char)size);
    buffer_append_string(out, text);
}

/* Ends the headers with a literal field that is not indexed, which leaves HPACK's table as the client has it.
 */
static void write_ticket(const struct meter *meter, struct evbuffer *to, const struct metered_call *call)
{
    char ticket[TICKET_DIGITS + sizeof meter->peer_digits];
    snprintf(ticket, sizeof ticket, "%0*u%s", TICKET_DIGITS, call->ticket, meter->peer_digits);
    struct buffer field = {0};
    buffer_append_byte(&field, 0);
    append_literal(&field, TICKET_HEADER);
    append_literal(&field, ticket);
    write_head(to, (struct frame){(uint32_t)field.size, call->stream, FRAME_CONTINUATION, END_HEADERS});
    evbuffer_add(to, field.data, field.size);
    buffer_free(&field);
}

static bool opens_call(const struct meter *meter, struct frame frame)
{
    return frame.type == FRAME_HEADERS && frame.stream > meter->last_stream && frame.stream % 2 == 1;
}

static bool holds_headers(struct frame frame)
{
    return frame.type == FRAME_HEADERS || frame.type == FRAME_CONTINUATION;
}

static void pass_request_frame(struct meter *meter, struct frame frame, struct evbuffer *from,
                               struct evbuffer *to)
{
    if (opens_call(meter, frame)) open_call(meter, &frame);
    struct metered_call *call = find_call(meter, frame.stream);
    if (call && call->arriving && frame.type == FRAME_DATA) charge_data(meter, call, &frame);
    const bool adds_ticket =
        call && meter->owes_ticket && holds_headers(frame) && (frame.flags & END_HEADERS);
    if (adds_ticket) frame.flags ^= END_HEADERS;
    write_head(to, frame);
    evbuffer_drain(from, FRAME_HEAD_BYTES);
    evbuffer_remove_buffer(from, to, frame.size);
    if (adds_ticket) {
        write_ticket(meter, to, call);
        meter->owes_ticket = false;
        meter->had_calls = true;
    }
    if (call && frame.type == FRAME_RST_STREAM) close_call(meter, call);
}

enum meter_state meter_pass_requests(struct meter *meter, struct evbuffer *from, struct evbuffer *to)
{
    if (!meter->has_preface) {
        char begun[sizeof PREFACE - 1];
        const size_t size = (size_t)evbuffer_copyout(from, begun, sizeof begun);
        if (memcmp(begun, PREFACE, size) != 0) return METER_BROKEN;
        if (size < sizeof begun) return METER_NEEDS_BYTES;
        evbuffer_remove_buffer(from, to, size);
        meter->has_preface = true;
    }
    for (struct frame frame; peek_frame(from, &frame);) {
        if (frame.size > MAX_FRAME_BYTES) return METER_BROKEN;
        if (evbuffer_get_length(from) < FRAME_HEAD_BYTES + frame.size) break;
        if (opens_call(meter, frame) && meter->count - meter->admitted_calls >= UNANSWERED_REFUSALS)
            return METER_NEEDS_ANSWERS;
        meter->header_bytes =
            FRAME_HEAD_BYTES + frame.size + (frame.type == FRAME_CONTINUATION ? meter->header_bytes : 0);
        if (meter->header_bytes > MAX_HEADER_BLOCK_BYTES) return METER_BROKEN;
        pass_request_frame(meter, frame, from, to);
    }
    return METER_NEEDS_BYTES;
}

void meter_pass_replies(struct meter *meter, struct evbuffer *from, struct evbuffer *to)
{
    struct frame frame;
    while (peek_frame(from, &frame) && evbuffer_get_length(from) >= FRAME_HEAD_BYTES + frame.size) {
        evbuffer_remove_buffer(from, to, FRAME_HEAD_BYTES + frame.size);
        meter->may_add_reply = !holds_headers(frame) || (frame.flags & END_HEADERS);
        const bool has_status = frame.type == FRAME_HEADERS && (frame.flags & END_STREAM);
        struct metered_call *ended =
            has_status || frame.type == FRAME_RST_STREAM ? find_call(meter, frame.stream) : NULL;
        if (ended) close_call(meter, ended);
    }
}

bool meter_has_preface(const struct meter *meter)
{
    return meter->has_preface;
}

bool meter_had_upload(const struct meter *meter)
{
    return meter->had_upload;
}

bool meter_has_calls(const struct meter *meter)
{
    return meter->count > meter->owes_ticket;
}

bool meter_has_cleared_call(const struct meter *meter)
{
    for (size_t i = 0; i < meter->count; i++)
        if (meter->tickets->verdicts[meter->calls[i].ticket] == VERDICT_NONE) return true;
    return false;
}

bool meter_had_calls(const struct meter *meter)
{
    return meter->had_calls;
}

bool meter_has_awaited_call(const struct meter *meter)
{
    for (size_t i = 0; i < meter->count; i++)
        if (!meter->tickets->excused[meter->calls[i].ticket]) return true;
    return false;
}

static void write_goaway(struct evbuffer *to, uint32_t last_stream)
{
    const uint32_t last_stream_and_no_error[] = {htonl(last_stream), 0};
    write_head(to, (struct frame){.size = sizeof last_stream_and_no_error, .type = FRAME_GOAWAY});
    evbuffer_add(to, last_stream_and_no_error, sizeof last_stream_and_no_error);
}

/* RFC 9113, 6.8: the highest stream that there can be refuses none. */
bool meter_write_farewell(const struct meter *meter, struct evbuffer *to)
{
    if (meter->may_add_reply) write_goaway(to, INT32_MAX);
    return meter->may_add_reply;
}

void meter_write_goaway(const struct meter *meter, struct evbuffer *to)
{
    write_goaway(to, meter->last_stream);
}
