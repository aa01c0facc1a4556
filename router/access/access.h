/* Who may call the server, and who a caller is: its keys, its TLS and its file of callers, for both ports. A
 * thread of its own reads the files again when they change. Any thread. */
#pragma once

#include "common/settings.h"
#include "common/tls.h"
#include "router/request/origin.h"

struct access;

/* Reads the files that `settings` name. They must outlive the result, which the caller owns. */
struct access *access_create(const struct settings *settings, struct error *err);
void access_destroy(struct access *access);

/* NULL if the ports speak plain text. A session made from its context gets the latest certificates. */
const struct tls *access_tls(const struct access *access);

/* Checks the value of the authorization header, which is empty if absent, and tells `origin` whose key it is.
 * The time taken tells nothing about the keys. */
bool access_check(const struct access *access, struct span authorization, struct origin *origin,
                  struct error *err);

/* The same for the admin's calls, which take only admin keys if there are any. */
bool access_check_admin(const struct access *access, struct span authorization, struct origin *origin,
                        struct error *err);

/* --caller-header in lower case, or NULL. */
const char *access_caller_header(const struct access *access);

/* After the check: settles the caller, with its weight and limits. The last value of that header comes before
 * the key, and the key before the name in the client's certificate. Either span is empty if absent. */
void access_identify(const struct access *access, struct span header_value, struct span peer_name,
                     struct origin *origin);

/* Appends, in Prometheus's text format, which files have changed and could not be used. */
void access_write_metrics(const struct access *access, struct buffer *out);
