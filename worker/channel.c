#include "worker/channel.h"

#include <errno.h>
#include <zmq.h>

#include "common/buffer.h"
#include "common/clock.h"
#include "common/heartbeat.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "common/progress.h"

struct channel {
    void *socket;
    void *losses; /* Gets a message when the peer disconnects, or misses its heartbeats. */
    char *peer;
    zmq_msg_t frame;
    struct buffer packed;
};

static const struct {
    int name, value;
} options[] = {
    {ZMQ_RECONNECT_IVL, 5}, /* The processes start together, so the first try often finds nobody. */
    {ZMQ_HEARTBEAT_IVL, 1000}, {ZMQ_HEARTBEAT_TIMEOUT, 15000}, {ZMQ_SNDTIMEO, 0}, {ZMQ_LINGER, 0},
};

static bool fail(const struct channel *channel, enum error_kind kind, struct error *err)
{
    return error_set(err, kind, "%s: %s", channel->peer, zmq_strerror(errno));
}

static struct channel *create(const char *peer)
{
    struct channel *channel = NEW(struct channel);
    channel->peer = string_format("%s", peer);
    zmq_msg_init(&channel->frame);
    return channel;
}

static bool create_sockets(struct channel *channel, void *context, bool reports_losses)
{
    static atomic_uint made_count;
    channel->socket = zmq_socket(context, ZMQ_DEALER);
    channel->losses = zmq_socket(context, ZMQ_PAIR);
    bool ok = channel->socket && channel->losses;
    for (size_t i = 0; ok && i < COUNT_OF(options); i++)
        ok =
            zmq_setsockopt(channel->socket, options[i].name, &options[i].value, sizeof options[i].value) == 0;
    char *address = string_format("inproc://losses-%u", made_count++);
    ok = ok &&
         zmq_socket_monitor(channel->socket, address, reports_losses ? ZMQ_EVENT_DISCONNECTED : 0) == 0 &&
         zmq_connect(channel->losses, address) == 0;
    free(address);
    return ok;
}

struct channel *channel_open(void *context, const char *folder, const char *name, enum channel_end end,
                             const char *peer, struct error *err)
{
    struct channel *channel = create(peer);
    char *address = string_format("ipc://%s/%s", folder, name);
    const bool ok = create_sockets(channel, context, true) &&
                    (end == CHANNEL_BIND ? zmq_bind : zmq_connect)(channel->socket, address) == 0;
    if (!ok) error_set(err, ERROR_INVALID, "--link-dir: %s: %s", address, zmq_strerror(errno));
    free(address);
    if (ok) return channel;
    channel_close(channel);
    return NULL;
}

struct channel *channel_open_tcp(void *context, const struct link_key *key, struct address *address,
                                 enum channel_end end, const char *peer, struct error *err)
{
    struct channel *channel = create(peer);
    const int retry_milliseconds = end == CHANNEL_CONNECT_ONCE ? -1 : 100;
    const int64_t most_bytes = end == CHANNEL_BIND ? 2 * CHANNEL_FRAME_BYTES : -1;
    if (!create_sockets(channel, context, end != CHANNEL_BIND) ||
        zmq_setsockopt(channel->socket, ZMQ_MAXMSGSIZE, &most_bytes, sizeof most_bytes) != 0 ||
        zmq_setsockopt(channel->socket, ZMQ_RECONNECT_IVL, &retry_milliseconds, sizeof(int)) != 0)
        fail(channel, ERROR_INTERNAL, err);
    else if (end == CHANNEL_BIND ? link_key_listen(key, channel->socket, address, err)
                                 : link_key_connect(key, channel->socket, address, err))
        return channel;
    channel_close(channel);
    return NULL;
}

void channel_close(struct channel *channel)
{
    if (!channel) return;
    zmq_msg_close(&channel->frame);
    if (channel->socket) {
        zmq_socket_monitor(channel->socket, NULL, 0);
        zmq_close(channel->socket);
    }
    if (channel->losses) zmq_close(channel->losses);
    buffer_free(&channel->packed);
    free(channel->peer);
    free(channel);
}

/* Wakes now and then, to show that it is the peer that keeps this thread waiting. False if polling fails. */
static bool poll_awake(zmq_pollitem_t *items, int count, int timeout_milliseconds)
{
    const double deadline_seconds = clock_seconds() + timeout_milliseconds * 1e-3;
    for (;;) {
        const int ready = zmq_poll(items, count, HEARTBEAT_MILLISECONDS);
        progress_note();
        if (ready < 0 && errno != EINTR) return false;
        if (ready > 0 || (timeout_milliseconds != CHANNEL_FOREVER && clock_seconds() > deadline_seconds))
            return true;
    }
}

static bool wait_for(struct channel *channel, short event, int timeout_milliseconds, struct error *err)
{
    zmq_pollitem_t items[] = {{.socket = channel->socket, .events = event},
                              {.socket = channel->losses, .events = ZMQ_POLLIN}};
    if (!poll_awake(items, COUNT_OF(items), timeout_milliseconds)) return fail(channel, ERROR_INTERNAL, err);
    if (items[0].revents) return true;
    return error_set(err, ERROR_UNAVAILABLE, "%s: %s", channel->peer,
                     items[1].revents ? "has ended or stopped answering" : "did not arrive in time");
}

bool channel_check(struct channel *channel, struct error *err)
{
    zmq_pollitem_t loss = {.socket = channel->losses, .events = ZMQ_POLLIN};
    return zmq_poll(&loss, 1, 0) <= 0 ||
           error_set(err, ERROR_UNAVAILABLE, "%s: has ended or stopped answering", channel->peer);
}

struct awakening channel_wait_with(struct channel *channel, int first, int second)
{
    zmq_pollitem_t items[] = {{.fd = first, .events = ZMQ_POLLIN},
                              {.fd = second, .events = ZMQ_POLLIN},
                              {.socket = channel->socket, .events = ZMQ_POLLIN},
                              {.socket = channel->losses, .events = ZMQ_POLLIN}};
    if (!poll_awake(items, COUNT_OF(items), CHANNEL_FOREVER)) return (struct awakening){.by_channel = true};
    return (struct awakening){items[2].revents || items[3].revents,
                              {items[0].revents != 0, items[1].revents != 0}};
}

bool channel_wait(struct channel *channel, uint32_t milliseconds)
{
    zmq_pollitem_t items[] = {{.socket = channel->socket, .events = ZMQ_POLLIN},
                              {.socket = channel->losses, .events = ZMQ_POLLIN}};
    return zmq_poll(items, COUNT_OF(items), MIN(milliseconds, (uint32_t)HEARTBEAT_MILLISECONDS)) > 0;
}

bool channel_send(struct channel *channel, struct span frame, bool more_follow, struct error *err)
{
    while (zmq_send(channel->socket, frame.data, frame.size, more_follow ? ZMQ_SNDMORE : 0) < 0) {
        if (errno != EAGAIN && errno != EINTR) return fail(channel, ERROR_INTERNAL, err);
        if (!wait_for(channel, ZMQ_POLLOUT, CHANNEL_ARRIVAL_MILLISECONDS, err)) return false;
    }
    return true;
}

bool channel_send_message(struct channel *channel, const ProtobufCMessage *message, bool more_follow,
                          struct error *err)
{
    char *bytes = buffer_at_least(&channel->packed, protobuf_c_message_get_packed_size(message));
    const size_t size = protobuf_c_message_pack(message, (uint8_t *)bytes);
    return channel_send(channel, (struct span){bytes, size}, more_follow, err);
}

bool channel_receive(struct channel *channel, int timeout_milliseconds, struct span *frame, struct error *err)
{
    while (zmq_msg_recv(&channel->frame, channel->socket, ZMQ_DONTWAIT) < 0) {
        if (errno != EAGAIN && errno != EINTR) return fail(channel, ERROR_INTERNAL, err);
        if (!wait_for(channel, ZMQ_POLLIN, timeout_milliseconds, err)) return false;
    }
    *frame = (struct span){zmq_msg_data(&channel->frame), zmq_msg_size(&channel->frame)};
    return true;
}

bool channel_has_more(const struct channel *channel)
{
    return zmq_msg_more(&channel->frame);
}
