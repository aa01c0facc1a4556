#include "worker/group/group.h"

#include <errno.h>
#include <stdio.h>
#include <sys/random.h>

#include "common/bounds.h"
#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "worker/channel.h"

struct group {
    uint32_t rank, ranks;
    uint64_t id;
    struct channel *channels[MAX_RANKS]; /* NULL for this rank. */
    int timeout_milliseconds;            /* Once all have met, heartbeats tell who is lost. */
};

static bool send_part(struct channel *channel, struct span part, struct error *err)
{
    for (; part.size > CHANNEL_FRAME_BYTES; part = span_from(part, CHANNEL_FRAME_BYTES))
        if (!channel_send(channel, (struct span){part.data, CHANNEL_FRAME_BYTES}, true, err)) return false;
    return channel_send(channel, part, false, err);
}

static bool receive_part(struct group *group, uint32_t rank, char *part, size_t part_bytes, struct error *err)
{
    size_t bytes = 0;
    do {
        struct span frame;
        if (!channel_receive(group->channels[rank], group->timeout_milliseconds, &frame, err)) return false;
        if (bytes + frame.size <= part_bytes) memcpy(part + bytes, frame.data, frame.size);
        bytes += frame.size;
    } while (channel_has_more(group->channels[rank]));
    return bytes == part_bytes ||
           error_set(err, ERROR_INTERNAL, "rank %u: sent %zu bytes, not %zu; all ranks need the same flags",
                     rank, bytes, part_bytes);
}

bool group_gather(struct group *group, void *parts, size_t part_bytes, struct error *err)
{
    const struct span own = {(char *)parts + group->rank * part_bytes, part_bytes};
    for (uint32_t rank = 0; rank < group->ranks; rank++)
        if (rank != group->rank && !send_part(group->channels[rank], own, err)) return false;
    for (uint32_t rank = 0; rank < group->ranks; rank++)
        if (rank != group->rank &&
            !receive_part(group, rank, (char *)parts + rank * part_bytes, part_bytes, err))
            return false;
    return true;
}

bool group_broadcast(struct group *group, void *bytes, size_t size, struct error *err)
{
    char *parts = memory_allocate(group->ranks, size);
    memcpy(parts + group->rank * size, bytes, size);
    const bool ok = group_gather(group, parts, size, err);
    memcpy(bytes, parts, size);
    free(parts);
    return ok;
}

bool group_least(struct group *group, uint64_t *value, struct error *err)
{
    uint64_t values[MAX_RANKS] = {0};
    values[group->rank] = *value;
    if (!group_gather(group, values, sizeof *value, err)) return false;
    for (uint32_t rank = 0; rank < group->ranks; rank++) *value = MIN(*value, values[rank]);
    return true;
}

/* ---- Meeting */

static bool open_channels(struct group *group, void *context, const char *link_dir, struct error *err)
{
    for (uint32_t rank = 0; rank < group->ranks; rank++) {
        if (rank == group->rank || group->channels[rank]) continue;
        char name[32], peer[32];
        snprintf(name, sizeof name, "%u-%u", MIN(rank, group->rank), MAX(rank, group->rank));
        snprintf(peer, sizeof peer, "rank %u", rank);
        const enum channel_end end = group->rank < rank ? CHANNEL_BIND : CHANNEL_CONNECT;
        group->channels[rank] = channel_open(context, link_dir, name, end, peer, err);
        if (!group->channels[rank]) return false;
    }
    return true;
}

static bool agree_on_id(struct group *group, struct error *err)
{
    if (getentropy(&group->id, sizeof group->id) != 0)
        return error_set(err, ERROR_INTERNAL, "getentropy: %s", strerror(errno));
    return group_broadcast(group, &group->id, sizeof group->id, err);
}

struct group *group_join(void *context, const char *link_dir, uint32_t rank, uint32_t ranks,
                         struct channel **remote, struct error *err)
{
    CHECK(rank < ranks && ranks <= MAX_RANKS);
    struct group *group = NEW(struct group);
    *group =
        (struct group){.rank = rank, .ranks = ranks, .timeout_milliseconds = CHANNEL_ARRIVAL_MILLISECONDS};
    for (uint32_t other = 0; remote && other < ranks; other++) {
        group->channels[other] = remote[other];
        remote[other] = NULL;
    }
    if (!open_channels(group, context, link_dir, err) || !agree_on_id(group, err)) {
        group_leave(group);
        return NULL;
    }
    group->timeout_milliseconds = CHANNEL_FOREVER;
    return group;
}

void group_leave(struct group *group)
{
    if (!group) return;
    for (uint32_t rank = 0; rank < group->ranks; rank++) channel_close(group->channels[rank]);
    free(group);
}

uint64_t group_id(const struct group *group)
{
    return group->id;
}

bool group_is_whole(struct group *group)
{
    struct error loss;
    for (uint32_t rank = 0; rank < group->ranks; rank++)
        if (rank != group->rank && !channel_check(group->channels[rank], &loss)) return false;
    return true;
}

/* ---- As a collective */

struct host_collective {
    struct collective collective;
    struct group *group;
    struct backend *backend;
    struct error failure;
};

static void collective_all_gather(struct collective *collective, void *parts, size_t part_bytes)
{
    struct host_collective *host = (struct host_collective *)collective;
    if (host->failure.kind == ERROR_NONE) group_gather(host->group, parts, part_bytes, &host->failure);
}

static bool collective_finish(struct collective *collective, struct error *err)
{
    const struct host_collective *host = (struct host_collective *)collective;
    if (host->failure.kind == ERROR_NONE) return host->backend->ops->finish(host->backend, err);
    *err = host->failure;
    return false;
}

static void collective_destroy(struct collective *collective)
{
    free(collective);
}

struct collective *group_collective_create(struct group *group, struct backend *backend)
{
    CHECK(backend->shares_host_memory);
    struct host_collective *host = NEW(struct host_collective);
    host->collective = (struct collective){group->rank, group->ranks, collective_all_gather,
                                           collective_finish, collective_destroy};
    host->group = group;
    host->backend = backend;
    return &host->collective;
}
