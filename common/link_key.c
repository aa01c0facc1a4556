#include "common/link_key.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <errno.h>
#include <pthread.h>
#include <sodium.h>
#include <zmq.h>

#include "common/check.h"
#include "common/file.h"
#include "common/memory.h"
#include "common/numbers.h"

enum { MAX_FILE_BYTES = 64 << 10, HANDSHAKE_MILLISECONDS = 5000 };

static void derive_pair(struct span secret, const char *purpose, struct key_pair *pair)
{
    uint8_t seed[crypto_box_SEEDBYTES];
    crypto_generichash(seed, sizeof seed, (const uint8_t *)secret.data, secret.size, (const uint8_t *)purpose,
                       strlen(purpose));
    crypto_box_seed_keypair(pair->public, pair->secret, seed);
}

static bool derive(struct span secret, struct link_key *key, struct error *err)
{
    while (secret.size > 0 && isspace((uint8_t)secret.data[secret.size - 1])) secret.size--;
    while (secret.size > 0 && isspace((uint8_t)secret.data[0])) secret = span_from(secret, 1);
    if (secret.size < LEAST_LINK_SECRET_BYTES)
        return error_set(err, ERROR_INVALID, "the secret has fewer than %d characters",
                         LEAST_LINK_SECRET_BYTES);
    CHECK(sodium_init() >= 0);
    derive_pair(secret, "lockstep link: listening", &key->listening);
    derive_pair(secret, "lockstep link: connecting", &key->connecting);
    return true;
}

bool link_key_read(const char *path, struct link_key *key, struct error *err)
{
    if (!zmq_has("curve"))
        return error_set(err, ERROR_UNSUPPORTED, "--link-key-file: this system's ZeroMQ lacks CURVE");
    struct buffer text = {0};
    const bool ok = file_read_text(path, MAX_FILE_BYTES, &text, err) &&
                    (derive(buffer_span(&text), key, err) || error_prefix(err, "%s", path));
    buffer_free(&text);
    if (ok) return true;
    const struct error cause = *err;
    return error_set(err, ERROR_INVALID, "--link-key-file: %s; `openssl rand -hex 32` makes a secret",
                     cause.message);
}

/* ---- Who may connect: ZeroMQ's ZAP, RFC 27 */

enum { ZAP_REQUEST_ID = 1, ZAP_MECHANISM = 5, ZAP_PUBLIC_KEY, ZAP_FRAMES };

struct guard {
    void *socket;
    uint8_t allowed[LINK_KEY_BYTES];
};

/* Returns false once the context has ended. */
static bool judge_next(const struct guard *guard)
{
    uint8_t frames[ZAP_FRAMES][LINK_KEY_BYTES];
    int sizes[ZAP_FRAMES] = {0}, more = true;
    for (size_t i = 0; more; i += i + 1 < ZAP_FRAMES) {
        while ((sizes[i] = zmq_recv(guard->socket, frames[i], sizeof frames[i], 0)) < 0)
            if (errno != EINTR) return false;
        if (zmq_getsockopt(guard->socket, ZMQ_RCVMORE, &more, &(size_t){sizeof more}) != 0) return false;
    }
    /* The mechanism is the listener's, so NULL is that of a folder's socket, which its permissions guard. */
    const struct span mechanism = {(const char *)frames[ZAP_MECHANISM], sizes[ZAP_MECHANISM]};
    const bool is_local = span_is(mechanism, "NULL");
    const bool allowed =
        is_local || (sizes[ZAP_PUBLIC_KEY] == LINK_KEY_BYTES &&
                     sodium_memcmp(frames[ZAP_PUBLIC_KEY], guard->allowed, LINK_KEY_BYTES) == 0);
    CHECK(sizes[ZAP_REQUEST_ID] <= LINK_KEY_BYTES);
    const struct span id = {(const char *)frames[ZAP_REQUEST_ID], sizes[ZAP_REQUEST_ID]}, none = {"", 0};
    const struct span user = span_of(is_local ? "" : "host");
    const struct span reply[] = {span_of("1.0"), id, span_of(allowed ? "200" : "400"), none, user};
    for (size_t i = 0; i < COUNT_OF(reply); i++)
        zmq_send(guard->socket, reply[i].data, reply[i].size, ZMQ_SNDMORE);
    zmq_send(guard->socket, "", 0, 0);
    return true;
}

static void *keep_guard(void *context)
{
    const struct guard guard = *(struct guard *)context;
    free(context);
    while (judge_next(&guard)) {
    }
    zmq_close(guard.socket);
    return NULL;
}

static void set_number(void *socket, int option, int value)
{
    CHECK(zmq_setsockopt(socket, option, &value, sizeof value) == 0);
}

static void set_key(void *socket, int option, const uint8_t *key)
{
    CHECK(zmq_setsockopt(socket, option, key, LINK_KEY_BYTES) == 0);
}

void link_key_guard(const struct link_key *key, void *context)
{
    struct guard *guard = NEW(struct guard);
    guard->socket = zmq_socket(context, ZMQ_REP);
    memcpy(guard->allowed, key->connecting.public, LINK_KEY_BYTES);
    set_number(guard->socket, ZMQ_LINGER, 0);
    CHECK(zmq_bind(guard->socket, "inproc://zeromq.zap.01") == 0);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, keep_guard, guard) == 0 && pthread_detach(thread) == 0);
}

bool link_key_was_shown(const zmq_msg_t *frame)
{
    const char *user = zmq_msg_gets(frame, "User-Id");
    return user && *user;
}

/* ---- Sockets */

static bool attach(int (*how)(void *, const char *), void *socket, const struct address *address)
{
    set_number(socket, ZMQ_IPV6, strpbrk(address->host, ":*") != NULL);
    set_number(socket, ZMQ_HANDSHAKE_IVL, HANDSHAKE_MILLISECONDS);
    char *spelled = address_spell(address), *endpoint = string_format("tcp://%s", spelled);
    const bool ok = how(socket, endpoint) == 0;
    free(endpoint);
    free(spelled);
    return ok;
}

/* A name may not resolve yet, or lead to loopback on its own host alone. */
static bool bind_address(void *socket, struct address address)
{
    struct in6_addr number;
    if (strcmp(address.host, "localhost") == 0) strcpy(address.host, "127.0.0.1");
    if (inet_pton(strchr(address.host, ':') ? AF_INET6 : AF_INET, address.host, &number) == 1) {
        if (attach(zmq_bind, socket, &address)) return true;
        if (errno != EADDRNOTAVAIL && errno != ENODEV) return false;
    }
    strcpy(address.host, "*");
    return attach(zmq_bind, socket, &address);
}

bool link_key_listen(const struct link_key *key, void *socket, struct address *address, struct error *err)
{
    static const char domain[] = "lockstep";
    set_number(socket, ZMQ_CURVE_SERVER, true);
    set_key(socket, ZMQ_CURVE_SECRETKEY, key->listening.secret);
    CHECK(zmq_setsockopt(socket, ZMQ_ZAP_DOMAIN, domain, strlen(domain)) == 0);
    if (!bind_address(socket, *address))
        return error_set(err, ERROR_INVALID, "cannot listen on port %u: %s", address->port,
                         zmq_strerror(errno));
    /* The listener has taken a copy of the options. */
    set_number(socket, ZMQ_CURVE_SERVER, false);
    char endpoint[sizeof address->host];
    CHECK(zmq_getsockopt(socket, ZMQ_LAST_ENDPOINT, endpoint, &(size_t){sizeof endpoint}) == 0);
    address->port = (uint16_t)strtoul(strrchr(endpoint, ':') + 1, NULL, 10);
    return true;
}

bool link_key_connect(const struct link_key *key, void *socket, const struct address *address,
                      struct error *err)
{
    set_key(socket, ZMQ_CURVE_SERVERKEY, key->listening.public);
    set_key(socket, ZMQ_CURVE_PUBLICKEY, key->connecting.public);
    set_key(socket, ZMQ_CURVE_SECRETKEY, key->connecting.secret);
    return attach(zmq_connect, socket, address) ||
           error_set(err, ERROR_UNAVAILABLE, "cannot connect to %s: %s", address->host, zmq_strerror(errno));
}
