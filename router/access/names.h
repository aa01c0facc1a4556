/* How callers get their names and ids. Any thread. */
#pragma once

#include <openssl/types.h>

#include "common/buffer.h"
#include "router/callers/caller.h"

/* Sets the name and the id. Any bytes will do: control characters are spelled out, and the end of a long text
 * gives way to a hash of it all. Naming a caller by another's `name` gives the same caller. */
void caller_set_name(struct caller *caller, struct span text);

/* The same for a key that has no name. The id follows the key, and only the name its line. */
void caller_set_key(struct caller *caller, struct span key, uint32_t line);

/* Fills `name` from the other end's certificate: its first URI, or else its common name, its first DNS name
 * or its fingerprint. Leaves it empty if `session` is NULL or has no certificate. */
void read_peer_name(const SSL *session, char name[MAX_CALLER_NAME_BYTES + 1]);

/* From the value of Envoy's x-forwarded-client-cert: the URI of the nearest client, or else all that is said
 * of that client. */
struct span forwarded_client_name(struct span value);
