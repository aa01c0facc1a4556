/* What follows from --hosts: where each rank runs, and what the hosts must have in common. Each host has an
 * equal run of ranks, and host 0 has the router too. */
#pragma once

#include "common/buffer.h"
#include "common/check.h"
#include "common/settings.h"

/* Refuses flags that cannot work together. The rest of this header trusts it. */
bool hosts_check(const struct settings *settings, struct error *err);

static inline uint32_t ranks_per_host(const struct settings *settings)
{
    const uint32_t ranks = settings->tensor_parallel / settings->hosts;
    CHECK(ranks > 0);
    return ranks;
}

static inline uint32_t host_of_rank(const struct settings *settings, uint32_t rank)
{
    return rank / ranks_per_host(settings);
}

/* A worker's place among those of its own host. */
static inline uint32_t local_rank(const struct settings *settings)
{
    return settings->rank % ranks_per_host(settings);
}

/* A line for each of a worker's flags that all ranks must share. Paths are left out. */
void hosts_describe_flags(const struct settings *settings, struct buffer *out);

/* Names the first that differs between two such descriptions, with both values. */
bool hosts_compare_flags(struct span own, struct span of_host_0, struct error *err);

/* The folders that flags name, which each host may have in a place of its own. Orders go by these numbers. */
enum { FOLDER_MODEL = 1, FOLDER_WEIGHTS_DIR, FOLDER_ADAPTER, FOLDER_FIRST_LORA_MODULE };

/* As the flag gives it, or NULL if there is no such folder. */
const char *hosts_folder(const struct settings *settings, uint32_t number);
