/* ZeroMQ's CURVE from the secret of --link-key-file, for the TCP connections between hosts.
 *
 * Every host derives the same two key pairs, one for ends that listen and one for ends that connect. Each end
 * accepts only the other pair's public key, so both prove that they know the secret. */
#pragma once

#include <stdint.h>
#include <zmq.h>

#include "common/address.h"

enum { LINK_KEY_BYTES = 32, LEAST_LINK_SECRET_BYTES = 32 };

struct link_key {
    struct key_pair {
        uint8_t public[LINK_KEY_BYTES], secret[LINK_KEY_BYTES];
    } listening, connecting;
};

/* Blanks and line ends around the secret do not count. No message quotes it. */
bool link_key_read(const char *path, struct link_key *key, struct error *err);

/* Starts the thread that checks the keys of those who connect to the sockets of `context`. Call it once,
 * before any listens. It ends with the context. */
void link_key_guard(const struct link_key *key, void *context);

/* Whether the frame's sender has passed that check, and so has not come through a folder's socket. */
bool link_key_was_shown(const zmq_msg_t *frame);

/* Listens at the address if it is a number that this host has, and otherwise on every interface. Port 0 is
 * replaced by the one taken. What the socket binds later is not encrypted. */
bool link_key_listen(const struct link_key *key, void *socket, struct address *address, struct error *err);

/* Does not wait. The host must be a number. */
bool link_key_connect(const struct link_key *key, void *socket, const struct address *address,
                      struct error *err);
