/* A copy of the prefix cache's keys as a tree, which decides what subscribers are told. One thread.
 *
 * They know of a block exactly while a request could reach it: while the cache has all full blocks from its
 * prompt's start up to it, and its adapter has a name. So a block's parent is always known to them, in
 * whatever order the cache loses and regains blocks. */
#pragma once

#include "router/events/batch.h"

struct mirror;

/* Events go to `batch`, which must outlive it. `model` sets its hashes apart from those of other models. */
struct mirror *mirror_create(struct batch *batch, struct span model);
void mirror_destroy(struct mirror *mirror);

void mirror_follow(struct mirror *mirror, const struct entry *entry);

/* Tells subscribers to forget everything, and then all that they should know. */
void mirror_retell(struct mirror *mirror);
