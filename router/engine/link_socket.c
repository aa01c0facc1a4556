#include "router/engine/link_socket.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <zmq.h>

#include "common/check.h"
#include "common/link_key.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "common/socket_event.h"

/* ZeroMQ's own thread in a worker answers heartbeats. They watch the connection, and the heartbeat the work.
 */
enum { HEARTBEAT_MILLISECONDS = 1000, SILENCE_MILLISECONDS = 12000 };

static const char SCHEME[] = "ipc://", MONITOR_ENDPOINT[] = "inproc://disconnections";

/* 0 if there is no such file. */
static ino_t present_inode(const struct link_socket *socket)
{
    struct stat status;
    return stat(socket->endpoint + strlen(SCHEME), &status) == 0 ? status.st_ino : 0;
}

static bool bind_endpoint(struct link_socket *socket, struct error *err)
{
    if (zmq_bind(socket->handle, socket->endpoint) != 0)
        return error_set(err, ERROR_INVALID, "--link-dir: cannot listen at %s: %s", socket->endpoint,
                         zmq_strerror(errno));
    socket->inode = present_inode(socket);
    return true;
}

bool link_socket_open(struct link_socket *socket, const char *folder, struct error *err)
{
    static const int options[][2] = {{ZMQ_LINGER, 0},
                                     {ZMQ_HEARTBEAT_IVL, HEARTBEAT_MILLISECONDS},
                                     {ZMQ_HEARTBEAT_TIMEOUT, SILENCE_MILLISECONDS}};
    *socket = (struct link_socket){.context = zmq_ctx_new(),
                                   .folder = link_dir_note(folder),
                                   .endpoint = string_format("%s%s/router", SCHEME, folder)};
    CHECK(socket->context != NULL);
    socket->handle = zmq_socket(socket->context, ZMQ_ROUTER);
    socket->monitor = zmq_socket(socket->context, ZMQ_PAIR);
    for (size_t i = 0; i < COUNT_OF(options); i++)
        CHECK(zmq_setsockopt(socket->handle, options[i][0], &options[i][1], sizeof(int)) == 0);
    CHECK(zmq_socket_monitor(socket->handle, MONITOR_ENDPOINT,
                             ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL) == 0);
    CHECK(zmq_connect(socket->monitor, MONITOR_ENDPOINT) == 0);
    return bind_endpoint(socket, err);
}

static void limit_messages(struct link_socket *socket, int64_t bytes)
{
    CHECK(zmq_setsockopt(socket->handle, ZMQ_MAXMSGSIZE, &bytes, sizeof bytes) == 0);
}

bool link_socket_open_to_hosts(struct link_socket *socket, const struct settings *settings, struct error *err)
{
    enum { MAX_REMOTE_MESSAGE_BYTES = 16 << 20 }; /* Only rank 0 sends rows. */
    struct link_key key;
    struct address address;
    if (!link_key_read(settings->link_key_file, &key, err)) return false;
    link_key_guard(&key, socket->context);
    limit_messages(socket, MAX_REMOTE_MESSAGE_BYTES);
    const bool ok = address_parse(settings->leader, &address, err) &&
                    link_key_listen(&key, socket->handle, &address, err);
    limit_messages(socket, -1);
    return ok || error_prefix(err, "--leader");
}

void link_socket_close(struct link_socket *socket)
{
    zmq_socket_monitor(socket->handle, NULL, 0);
    zmq_close(socket->monitor);
    zmq_close(socket->handle);
    zmq_ctx_term(socket->context);
    free(socket->endpoint);
}

void link_socket_wait(struct link_socket *socket, int descriptor, int milliseconds)
{
    zmq_pollitem_t items[] = {{.socket = socket->handle, .events = ZMQ_POLLIN},
                              {.socket = socket->monitor, .events = ZMQ_POLLIN},
                              {.fd = descriptor, .events = ZMQ_POLLIN}};
    zmq_poll(items, COUNT_OF(items), milliseconds);
}

int link_socket_next_loss(struct link_socket *socket)
{
    for (struct socket_event event; socket_event_next(socket->monitor, &event);) {
        if (event.kind == ZMQ_EVENT_DISCONNECTED) return event.value;
        socket->met_other_key |= event.value == ZMQ_PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC;
    }
    return -1;
}

bool link_socket_mend(struct link_socket *socket, bool in_use, struct error *err)
{
    if (socket->inode != 0 && present_inode(socket) == socket->inode) return true;
    if (!link_dir_restore(socket->folder, err)) return false;
    if (!in_use) zmq_unbind(socket->handle, socket->endpoint);
    socket->inode = 0;
    if (!bind_endpoint(socket, err)) return false;
    log_warning("the router's socket in %s had been removed; it listens there again", socket->folder.path);
    return true;
}
