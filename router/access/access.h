/* Who may call the server: its API keys and its TLS, for both ports. Constant once made, so any thread may
 * use it. */
#pragma once

#include "common/settings.h"
#include "common/tls.h"
#include "router/request/origin.h"

struct access;

/* Reads the files that `settings` name. The caller owns the result. */
struct access *access_create(const struct settings *settings, struct error *err);
void access_destroy(struct access *access);

/* NULL if the ports speak plain text. */
const struct tls *access_tls(const struct access *access);

/* Checks the value of the authorization header, which is empty if absent. Tells `origin` whose key it is.
 * The time taken tells nothing about the keys. */
bool access_check(const struct access *access, struct span authorization, struct origin *origin,
                  struct error *err);

/* The same for the admin's calls, which take only admin keys if there are any. */
bool access_check_admin(const struct access *access, struct span authorization, struct origin *origin,
                        struct error *err);
