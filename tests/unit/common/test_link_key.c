/* Both ends must have the secret: a public key that has leaked gets neither in. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <zmq.h>

#include "common/link_key.h"
#include "common/socket_event.h"
#include "tests/unit/unit.h"

static struct link_key key_of(const char *secret)
{
    char path[] = "/tmp/lockstep-test-XXXXXX";
    const int file = mkstemp(path);
    ck_assert_int_eq(write(file, secret, strlen(secret)), strlen(secret));
    close(file);
    struct link_key key;
    struct error err;
    const bool is_read = link_key_read(path, &key, &err);
    unlink(path);
    ck_assert_msg(is_read, "%s", err.message);
    return key;
}

static void *open_socket(void *context, int type)
{
    void *socket = zmq_socket(context, type);
    ck_assert_int_eq(zmq_setsockopt(socket, ZMQ_LINGER, &(int){0}, sizeof(int)), 0);
    return socket;
}

/* How the handshake ends, for the end that listens. A `caller` of NULL does not encrypt. */
static int shake_hands(const struct link_key *listener, const struct link_key *caller)
{
    void *context = zmq_ctx_new();
    void *listening = open_socket(context, ZMQ_DEALER), *calling = open_socket(context, ZMQ_DEALER);
    void *monitor = open_socket(context, ZMQ_PAIR);
    const int endings =
        ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_HANDSHAKE_FAILED_AUTH | ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL;
    ck_assert(zmq_socket_monitor(listening, "inproc://events", endings) == 0 &&
              zmq_connect(monitor, "inproc://events") == 0);
    link_key_guard(listener, context);
    struct address address = {"127.0.0.1", 0};
    struct error err;
    ck_assert(link_key_listen(listener, listening, &address, &err));
    char endpoint[32];
    snprintf(endpoint, sizeof endpoint, "tcp://127.0.0.1:%u", address.port);
    ck_assert(caller ? link_key_connect(caller, calling, &address, &err)
                     : zmq_connect(calling, endpoint) == 0);
    struct socket_event event;
    ck_assert(zmq_poll(&(zmq_pollitem_t){.socket = monitor, .events = ZMQ_POLLIN}, 1, -1) == 1 &&
              socket_event_next(monitor, &event));
    zmq_socket_monitor(listening, NULL, 0);
    ck_assert(zmq_close(calling) == 0 && zmq_close(listening) == 0 && zmq_close(monitor) == 0);
    zmq_ctx_term(context);
    return event.kind;
}

START_TEST(both_ends_need_the_secret)
{
    const struct link_key right = key_of("0123456789abcdef0123456789abcdef"),
                          other = key_of("0123456789abcdef0123456789abcdee");
    ck_assert_int_eq(shake_hands(&right, &right), ZMQ_EVENT_HANDSHAKE_SUCCEEDED);
    ck_assert_int_eq(shake_hands(&right, &other), ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL);
    ck_assert_int_eq(shake_hands(&right, NULL), ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL);
    const struct link_key other_caller = {right.listening, other.connecting};
    ck_assert_int_eq(shake_hands(&right, &other_caller), ZMQ_EVENT_HANDSHAKE_FAILED_AUTH);
    const struct link_key other_listener = {other.listening, right.connecting};
    ck_assert_int_eq(shake_hands(&other_listener, &right), ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL);
}

void add_tests(TCase *tests)
{
    tcase_add_test(tests, both_ends_need_the_secret);
}
