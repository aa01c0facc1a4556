#include "router/events/channel.h"

#include <endian.h>
#include <errno.h>
#include <zmq.h>

#include "common/address.h"
#include "common/check.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/numbers.h"

enum {
    QUEUED_MESSAGES = 2048, /* For each subscriber. One that is further behind misses messages. */
    MAX_HEARD_BYTES = 4096, /* Of a subscription or a request. */
    LINGER_MILLISECONDS = 200,
};

struct channel {
    void *context, *publisher, *replayer;
    const char *topic;
    uint64_t next_number;

    /* With a replayer: every message from number 0 on. ZeroMQ shares their bytes with all its queues. */
    void **history; /* Of zmq_msg_t, which must not move. */
    size_t history_count, history_capacity, history_bytes;
    struct history_limits limits, full_at;
};

static void set_option(void *socket, int option, int value)
{
    CHECK(zmq_setsockopt(socket, option, &value, sizeof value) == 0);
}

static void *create_socket(struct channel *channel, int type, int queued_messages)
{
    void *socket = zmq_socket(channel->context, type);
    CHECK(socket != NULL);
    set_option(socket, ZMQ_SNDHWM, queued_messages);
    set_option(socket, ZMQ_LINGER, LINGER_MILLISECONDS);
    set_option(socket, ZMQ_TCP_KEEPALIVE, 1);
    CHECK(zmq_setsockopt(socket, ZMQ_MAXMSGSIZE, &(int64_t){MAX_HEARD_BYTES}, sizeof(int64_t)) == 0);
    return socket;
}

static bool read_endpoint(const char *endpoint, struct address *address, struct error *err)
{
    static const char scheme[] = "tcp://";
    if (span_starts_with(span_of(endpoint), span_of(scheme)) &&
        address_parse(endpoint + strlen(scheme), address, err))
        return true;
    return error_set(err, ERROR_INVALID, "\"%s\" is not tcp://HOST:PORT, such as tcp://*:5557", endpoint);
}

static bool join(void *socket, const char *endpoint, bool always_listens, struct error *err)
{
    struct address address = {0};
    if (!read_endpoint(endpoint, &address, err)) return false;
    const struct span host = span_of(address.host);
    const bool listens =
        always_listens || span_is(host, "*") || span_is(host, "0.0.0.0") || span_is(host, "::");
    if (!listens && address.port == 0) return error_set(err, ERROR_INVALID, "cannot connect to port 0");
    /* Not for a name, of which ZeroMQ would then try the IPv6 address alone. */
    set_option(socket, ZMQ_IPV6, span_is(host, "*") || strchr(address.host, ':'));
    if ((listens ? zmq_bind : zmq_connect)(socket, endpoint) != 0)
        return error_set(err, ERROR_INVALID, "cannot %s %s: %s", listens ? "listen at" : "connect to",
                         endpoint, zmq_strerror(errno));
    return true;
}

static void log_endpoint(void *socket, const char *what)
{
    char endpoint[512];
    CHECK(zmq_getsockopt(socket, ZMQ_LAST_ENDPOINT, endpoint, &(size_t){sizeof endpoint}) == 0);
    log_info("KV events are %s at %s", what, endpoint);
}

static bool open_publisher(struct channel *channel, const char *endpoint, struct error *err)
{
    /* A PUB socket that also tells of every subscription, and keeps nothing for one who has gone. */
    channel->publisher = create_socket(channel, ZMQ_XPUB, QUEUED_MESSAGES);
    set_option(channel->publisher, ZMQ_XPUB_VERBOSE, 1);
    set_option(channel->publisher, ZMQ_IMMEDIATE, 1);
    if (!join(channel->publisher, endpoint, false, err)) return error_prefix(err, "--kv-events-endpoint");
    log_endpoint(channel->publisher, "published");
    return true;
}

static bool open_replayer(struct channel *channel, const char *endpoint, struct error *err)
{
    channel->replayer = create_socket(channel, ZMQ_ROUTER, (int)channel->limits.messages + QUEUED_MESSAGES);
    if (!join(channel->replayer, endpoint, true, err))
        return error_prefix(err, "--kv-events-replay-endpoint");
    log_endpoint(channel->replayer, "replayed");
    return true;
}

struct channel *channel_open(const char *endpoint, const char *replay_endpoint, const char *topic,
                             struct history_limits limits, struct error *err)
{
    struct channel *channel = NEW(struct channel);
    *channel = (struct channel){zmq_ctx_new(), .topic = topic, .limits = limits, .full_at = limits};
    CHECK(channel->context != NULL);
    if (open_publisher(channel, endpoint, err) &&
        (!replay_endpoint || open_replayer(channel, replay_endpoint, err)))
        return channel;
    channel_close(channel);
    return NULL;
}

static void free_message(zmq_msg_t *message)
{
    zmq_msg_close(message);
    free(message);
}

static void forget_history(struct channel *channel)
{
    while (channel->history_count > 0) free_message(channel->history[--channel->history_count]);
    channel->history_bytes = 0;
}

void channel_close(struct channel *channel)
{
    zmq_close(channel->publisher);
    if (channel->replayer) zmq_close(channel->replayer);
    zmq_ctx_term(channel->context);
    forget_history(channel);
    free(channel->history);
    free(channel);
}

/* Both kinds of socket drop a whole message for a peer whose queue is full. `payload` may be NULL. */
static void send_frames(void *socket, const char *topic, uint64_t number, zmq_msg_t *payload)
{
    zmq_send(socket, topic, strlen(topic), ZMQ_SNDMORE);
    zmq_send(socket, &(uint64_t){htobe64(number)}, sizeof number, ZMQ_SNDMORE);
    zmq_msg_t shared;
    zmq_msg_init(&shared);
    if (payload) zmq_msg_copy(&shared, payload);
    zmq_msg_send(&shared, socket, 0);
    zmq_msg_close(&shared);
}

void channel_send(struct channel *channel, struct span payload)
{
    zmq_msg_t *message = NEW(zmq_msg_t);
    CHECK(zmq_msg_init_size(message, payload.size) == 0);
    memcpy(zmq_msg_data(message), payload.data, payload.size);
    send_frames(channel->publisher, channel->topic, channel->next_number++, message);
    if (!channel->replayer) {
        free_message(message);
        return;
    }
    RESERVE(channel->history, channel->history_capacity, channel->history_count + 1);
    channel->history[channel->history_count++] = message;
    channel->history_bytes += payload.size;
}

bool channel_wait(struct channel *channel, int milliseconds)
{
    zmq_pollitem_t items[] = {{.socket = channel->publisher, .events = ZMQ_POLLIN},
                              {.socket = channel->replayer, .events = ZMQ_POLLIN}};
    zmq_poll(items, channel->replayer ? 2 : 1, milliseconds);
    bool joined = false;
    char subscribes;
    for (int i = 0, size; i < QUEUED_MESSAGES; i++) {
        size = zmq_recv(channel->publisher, &subscribes, 1, ZMQ_DONTWAIT);
        if (size < 0) break;
        joined |= size > 0 && subscribes == 1;
    }
    return joined;
}

struct replay_request {
    char peer[256];
    size_t peer_size;
    uint64_t first;
};

/* After the peer's name come an empty frame and the first number that it wants. */
static bool read_request(void *socket, struct replay_request *request)
{
    const int peer_size = zmq_recv(socket, request->peer, sizeof request->peer, ZMQ_DONTWAIT);
    if (peer_size < 0) return false;
    request->peer_size = MIN((size_t)peer_size, sizeof request->peer);
    int frames = 0, size = 0, more = 0;
    for (; zmq_getsockopt(socket, ZMQ_RCVMORE, &more, &(size_t){sizeof more}) == 0 && more; frames++)
        size = zmq_recv(socket, &request->first, sizeof request->first, ZMQ_DONTWAIT);
    request->first = be64toh(request->first);
    return frames == 2 && size == sizeof request->first;
}

static void answer(struct channel *channel, const struct replay_request *request, uint64_t number,
                   zmq_msg_t *payload)
{
    zmq_send(channel->replayer, request->peer, request->peer_size, ZMQ_SNDMORE);
    zmq_send(channel->replayer, "", 0, ZMQ_SNDMORE);
    send_frames(channel->replayer, payload ? channel->topic : "", number, payload);
}

void channel_replay(struct channel *channel)
{
    struct replay_request request = {0};
    if (!channel->replayer || !read_request(channel->replayer, &request)) return;
    for (uint64_t number = request.first; number < channel->history_count; number++)
        answer(channel, &request, number, channel->history[number]);
    answer(channel, &request, UINT64_MAX, NULL);
}

bool channel_history_is_full(const struct channel *channel)
{
    return channel->history_count >= channel->full_at.messages ||
           channel->history_bytes >= channel->full_at.bytes;
}

void channel_begin_history(struct channel *channel, void (*begin)(void *context), void *context)
{
    forget_history(channel);
    channel->next_number = 0;
    begin(context);
    channel->full_at = (struct history_limits){channel->history_count + channel->limits.messages,
                                               channel->history_bytes + channel->limits.bytes};
}
