/* A rank's connections in a group across hosts: to the router, and to the ranks of other hosts. Of two such
 * ranks the lower listens, on any free port, and the router passes that on. One thread. */
#pragma once

#include "common/settings.h"
#include "lockstep/worker/v1/step.pb-c.h"
#include "worker/channel.h"

struct crossing;

/* Reads the key. `context` is ZeroMQ's. */
struct crossing *crossing_create(const struct settings *settings, void *context, struct error *err);
/* Takes NULL. */
void crossing_destroy(struct crossing *crossing);

/* Completes the question, and asks it until the router admits the rank or refuses it for good, or
 * --leader-seconds have passed. The caller owns the result, on which START will come. */
struct channel *crossing_join(struct crossing *crossing, Lockstep__Worker__V1__Question question,
                              struct error *err);

/* Turns an order REFUSE into an error. */
bool crossing_check_order(const Lockstep__Worker__V1__Order *order, struct error *err);

/* After joining: a second channel to the router, for the caller to own, and the rank's name in its Beats. */
struct channel *crossing_open_beats(struct crossing *crossing, uint64_t *process, struct error *err);

/* Gives a channel for each rank of another host and NULL for the rest, for group_join to take. */
struct channel **crossing_reach_ranks(struct crossing *crossing, const Lockstep__Worker__V1__Order *start,
                                      struct error *err);
