#include "router/grpc/passage.h"

#include <errno.h>
#include <event2/bufferevent_ssl.h>
#include <event2/event.h>
#include <linux/sockios.h>
#include <math.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/check.h"
#include "common/clock.h"
#include "common/memory.h"
#include "router/access/names.h"

enum { BACKED_UP_BYTES = 64 << 10, READ_BYTES = 64 << 10, UPLOAD_READ_BYTES = 1 << 20 };

struct passage {
    LIST_ENTRY(passage) link;
    struct passages *all;
    struct bufferevent *client, *to_server;
    struct event *server_readable; /* A bufferevent would read only 4 KiB at a time. */
    struct evbuffer *from_server;
    struct meter *meter; /* NULL once gRPC's side has been closed. */
    struct event *timeout, *old_age;
    enum { FAREWELL_NONE, FAREWELL_DUE, FAREWELL_SAID } farewell;
    double farewell_seconds; /* When it fell due. */
    bool owes_only_farewell; /* A client that has vanished never acknowledges it. */
    bool spare, is_widened;
};

static void close_server_side(struct passage *passage)
{
    if (!passage->meter) return;
    meter_destroy(passage->meter);
    passage->meter = NULL;
    event_free(passage->server_readable);
    evbuffer_free(passage->from_server);
    /* libevent closes the socket only in a later turn of its loop, which never comes at the end. */
    shutdown(bufferevent_getfd(passage->to_server), SHUT_RDWR);
    bufferevent_free(passage->to_server);
}

static void destroy_passage(struct passage *passage)
{
    struct passages *all = passage->all;
    close_server_side(passage);
    bufferevent_free(passage->client);
    event_free(passage->timeout);
    event_free(passage->old_age);
    LIST_REMOVE(passage, link);
    listener_leave(all->listener, passage->spare);
    free(passage);
    if (all->stopping && LIST_EMPTY(&all->open)) event_base_loopbreak(all->base);
}

static size_t unsent_bytes(struct bufferevent *socket)
{
    return evbuffer_get_length(bufferevent_get_output(socket));
}

/* `request` is SIOCINQ or SIOCOUTQ. */
static bool kernel_holds_bytes(struct bufferevent *socket, unsigned long request)
{
    int bytes = 0;
    return ioctl(bufferevent_getfd(socket), request, &bytes) == 0 && bytes > 0;
}

/* Whether gRPC has written something that the client's machine has not acknowledged. */
static bool is_sending(const struct passage *passage)
{
    if (passage->meter && kernel_holds_bytes(passage->to_server, SIOCINQ)) return true;
    return !passage->owes_only_farewell &&
           (unsent_bytes(passage->client) > 0 || kernel_holds_bytes(passage->client, SIOCOUTQ));
}

static void set_timeout(struct passage *passage, uint32_t seconds)
{
    event_add(passage->timeout, &(struct timeval){.tv_sec = seconds});
}

static void linger(struct passage *passage)
{
    struct evbuffer *input = bufferevent_get_input(passage->client);
    evbuffer_drain(input, evbuffer_get_length(input));
    bufferevent_enable(passage->client, EV_READ);
    if (unsent_bytes(passage->client) > 0) return;
    if (passage->all->stopping && !is_sending(passage))
        destroy_passage(passage);
    else
        shutdown(bufferevent_getfd(passage->client), SHUT_WR);
}

static void hang_up(struct passage *passage)
{
    close_server_side(passage);
    set_timeout(passage, passage->spare ? SPARE_LINGER_SECONDS : LINGER_SECONDS);
    linger(passage);
}

static void send_away(struct passage *passage)
{
    meter_write_goaway(passage->meter, bufferevent_get_output(passage->client));
    hang_up(passage);
}

static void say_farewell_if_due(struct passage *passage)
{
    if (passage->farewell != FAREWELL_DUE) return;
    const bool was_sending = is_sending(passage);
    if (!meter_write_farewell(passage->meter, bufferevent_get_output(passage->client))) return;
    passage->farewell = FAREWELL_SAID;
    passage->owes_only_farewell = !was_sending;
}

/* The client closes the connection when its calls have ended. */
static void ask_to_leave(struct passage *passage)
{
    if (!passage->meter || passage->farewell != FAREWELL_NONE) return;
    passage->farewell = FAREWELL_DUE;
    passage->farewell_seconds = clock_seconds();
    say_farewell_if_due(passage);
}

/* The client's first bytes come after the handshake, and before any call. */
static void introduce_client(struct passage *passage)
{
    char name[MAX_CALLER_NAME_BYTES + 1];
    read_peer_name(bufferevent_openssl_get_ssl(passage->client), name);
    meter_set_peer(passage->meter, name);
}

/* Moves what can be moved, and reads from each side only while the other keeps up. May end the passage. */
static void pump(struct passage *passage)
{
    struct bufferevent *client = passage->client;
    struct meter *meter = passage->meter;
    const bool had_calls = meter_has_calls(meter);
    if (!meter_has_preface(meter)) introduce_client(passage);
    meter_pass_replies(meter, passage->from_server, bufferevent_get_output(client));
    say_farewell_if_due(passage);
    const enum meter_state state =
        meter_pass_requests(meter, bufferevent_get_input(client), bufferevent_get_output(passage->to_server));

    const bool wants_requests =
        state == METER_NEEDS_BYTES && unsent_bytes(passage->to_server) < BACKED_UP_BYTES;
    if (wants_requests != ((bufferevent_get_enabled(client) & EV_READ) != 0))
        (wants_requests ? bufferevent_enable : bufferevent_disable)(client, EV_READ);
    if (unsent_bytes(client) < BACKED_UP_BYTES)
        event_add(passage->server_readable, NULL);
    else
        event_del(passage->server_readable);

    if (state == METER_BROKEN)
        hang_up(passage);
    else if (passage->spare && meter_had_calls(meter) && !meter_has_calls(meter))
        send_away(passage);
    else if (!passage->spare && meter_has_calls(meter))
        event_del(passage->timeout);
    else if (!passage->spare && had_calls)
        set_timeout(passage, passage->all->settings->receive_seconds);
}

static void on_socket_ready(struct bufferevent *socket, void *context)
{
    (void)socket;
    struct passage *passage = context;
    (passage->meter ? pump : linger)(passage);
}

/* libevent has read 4 KiB. Its next read finds any error or end that this one meets. */
static void read_more(struct bufferevent *client)
{
    struct evbuffer *input = bufferevent_get_input(client);
    struct evbuffer_iovec room;
    evbuffer_unfreeze(input, 0);
    CHECK(evbuffer_reserve_space(input, UPLOAD_READ_BYTES, &room, 1) == 1);
    const ssize_t size = read(bufferevent_getfd(client), room.iov_base, UPLOAD_READ_BYTES);
    room.iov_len = size > 0 ? (size_t)size : 0;
    evbuffer_commit_space(input, &room, 1);
    evbuffer_freeze(input, 0);
}

/* gRPC then takes a whole window in one turn. */
static void widen(struct passage *passage)
{
    const int bytes = UPLOAD_READ_BYTES;
    setsockopt(bufferevent_getfd(passage->to_server), SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes);
    passage->is_widened = true;
}

/* Strangers' connections keep their small buffers. */
static void on_client_readable(struct bufferevent *client, void *context)
{
    struct passage *passage = context;
    if (!passage->is_widened && passage->meter && meter_had_upload(passage->meter)) widen(passage);
    if (passage->is_widened && passage->meter && !passage->all->tls) read_more(client);
    on_socket_ready(client, passage);
}

static void on_client_event(struct bufferevent *socket, short what, void *passage)
{
    (void)socket;
    if (what != BEV_EVENT_CONNECTED) destroy_passage(passage);
}

static void on_server_readable(evutil_socket_t descriptor, short what, void *context)
{
    (void)what;
    struct passage *passage = context;
    char bytes[READ_BYTES];
    const ssize_t size = read(descriptor, bytes, sizeof bytes);
    if (size > 0) {
        evbuffer_add(passage->from_server, bytes, (size_t)size);
        passage->owes_only_farewell = false;
        pump(passage);
    } else if (size == 0 || (errno != EAGAIN && errno != EINTR)) {
        hang_up(passage);
    }
}

static void on_timeout(evutil_socket_t none, short what, void *context)
{
    (void)none;
    (void)what;
    struct passage *passage = context;
    if (passage->spare && passage->meter && meter_has_cleared_call(passage->meter))
        set_timeout(passage, SPARE_SECONDS);
    else
        (passage->meter && meter_has_preface(passage->meter) ? send_away : destroy_passage)(passage);
}

static void on_old_age(evutil_socket_t none, short what, void *passage)
{
    (void)none;
    (void)what;
    ask_to_leave(passage);
}

static void start_ageing(struct passage *passage)
{
    const double seconds = connection_life_seconds(passage->all->settings);
    if (isinf(seconds)) return;
    event_add(passage->old_age, &(struct timeval){(time_t)seconds, (suseconds_t)(fmod(seconds, 1) * 1e6)});
}

void passage_open(struct passages *all, int client, int server)
{
    const bool spare = listener_enter(all->listener);
    struct passage *passage = NEW(struct passage);
    *passage = (struct passage){
        .all = all,
        .client = server_socket_create(all->base, client, all->tls, "h2"),
        .to_server = server_socket_create(all->base, server, NULL, NULL),
        .server_readable = event_new(all->base, server, EV_READ | EV_PERSIST, on_server_readable, passage),
        .from_server = evbuffer_new(),
        .meter = meter_create(all->tickets, spare),
        .timeout = evtimer_new(all->base, on_timeout, passage),
        .old_age = evtimer_new(all->base, on_old_age, passage),
        .spare = spare,
    };
    CHECK(passage->server_readable && passage->from_server && passage->timeout && passage->old_age);
    LIST_INSERT_HEAD(&all->open, passage, link);
    bufferevent_setcb(passage->client, on_client_readable, on_socket_ready, on_client_event, passage);
    /* If gRPC closes its end, reading finds that out, after gRPC's last words. */
    bufferevent_setcb(passage->to_server, NULL, on_socket_ready, NULL, passage);
    set_timeout(passage, spare ? SPARE_SECONDS : all->settings->receive_seconds);
    start_ageing(passage);
    pump(passage);
}

void passages_ask_to_leave(struct passages *all)
{
    struct passage *passage;
    LIST_FOREACH(passage, &all->open, link) ask_to_leave(passage);
}

static bool is_busy(const struct passage *passage)
{
    return (passage->meter && (clock_seconds() < passage->farewell_seconds + FAREWELL_SECONDS ||
                               meter_has_awaited_call(passage->meter))) ||
           is_sending(passage);
}

bool passages_are_busy(const struct passages *all)
{
    const struct passage *passage = LIST_FIRST(&all->open);
    while (passage && !is_busy(passage)) passage = LIST_NEXT(passage, link);
    return passage != NULL;
}

void passages_stop(struct passages *all)
{
    all->stopping = true;
    for (struct passage *passage = LIST_FIRST(&all->open), *next; passage; passage = next) {
        next = LIST_NEXT(passage, link);
        if (!passage->meter) linger(passage);
    }
}

void passages_close(struct passages *all)
{
    for (struct passage *passage = LIST_FIRST(&all->open), *next; passage; passage = next) {
        next = LIST_NEXT(passage, link);
        destroy_passage(passage);
    }
}
