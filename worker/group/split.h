/* Which outputs of each matrix a rank computes. Every output is summed whole on one rank, so the number
 * of ranks changes no bit. */
#pragma once

#include "common/bounds.h"
#include "common/error.h"
#include "worker/model/spec.h"

struct share {
    uint32_t first, count;
};

/* Columns dealt out in order. No share is larger than `most`. */
struct split {
    struct share shares[MAX_RANKS];
    struct share own;
    uint32_t total, most;
};

/* A rank's place in its group. */
struct rank {
    uint32_t index, count;
};

/* Refuses a number of ranks that cannot work, and names those that can. The functions below take no other. */
bool split_check_ranks(const struct model_spec *spec, uint32_t ranks, struct error *err);

struct split split_columns(uint32_t total, struct rank rank);
/* Cuts no group in two. If there are too few to go round, every rank has all of them. */
struct split split_groups(uint32_t total, uint32_t group_columns, struct rank rank);

/* A rank has whole key heads and the queries that use them. With more ranks than key heads, several hold the
 * same one, and share out its queries. */
struct head_split {
    struct head_shape heads; /* This rank's. */
    struct split queries;    /* In columns, as are the next two. */
    struct share keys;
    struct split key_sources; /* For gathering keys: each column comes from one of the ranks that hold it. */
};

struct head_split split_heads(struct head_shape heads, struct rank rank);

/* A recurrent layer is split likewise, with its value heads in the place of queries. */
struct delta_split {
    struct delta_shape shape; /* This rank's. */
    struct share keys;        /* In columns, as is the next. Its queries have the same. */
    struct split values;
    struct share value_heads;
};

struct delta_split split_delta(struct delta_shape shape, struct rank rank);
