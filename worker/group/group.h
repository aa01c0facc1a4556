/* The ranks of a tensor-parallel group as their hosts see each other: a channel between every two. They
 * meet and agree through it on any device, and on a CPU it carries the activations too.
 *
 * Every rank must make the same calls in the same order. Losing a rank is ERROR_UNAVAILABLE. */
#pragma once

#include "kernels/collective.h"

struct channel;
struct group;

/* Waits for all ranks, which need not have loaded anything. `context` is ZeroMQ's. `remote` is NULL on
 * one host. Otherwise it has a channel for each rank of another, which the group takes out. */
struct group *group_join(void *context, const char *link_dir, uint32_t rank, uint32_t ranks,
                         struct channel **remote, struct error *err);
void group_leave(struct group *group);

/* Drawn at random by rank 0. */
uint64_t group_id(const struct group *group);

/* Whether every other rank is still there. */
bool group_is_whole(struct group *group);

/* Fills in the other ranks' `parts`. */
bool group_gather(struct group *group, void *parts, size_t part_bytes, struct error *err);

/* Replaces `bytes` with rank 0's. */
bool group_broadcast(struct group *group, void *bytes, size_t size, struct error *err);

/* Replaces `*value` with the least that any rank has. */
bool group_least(struct group *group, uint64_t *value, struct error *err);

/* For a back end that shares host memory. The group and the back end must outlive the result. */
struct collective *group_collective_create(struct group *group, struct backend *backend);
