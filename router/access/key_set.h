/* The keys of one file, and whose they are. Constant once made. */
#pragma once

#include "common/error.h"
#include "router/request/origin.h"

struct key_set;

/* The caller owns the result. */
struct key_set *key_set_read(const char *path, struct error *err);

/* Takes NULL. */
void key_set_destroy(struct key_set *set);

/* If the set has the key, tells `origin` its line and its caller. The time taken tells nothing of the keys.
 */
bool key_set_find(const struct key_set *set, struct span key, struct origin *origin);
