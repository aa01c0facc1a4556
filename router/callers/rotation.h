/* A queue in which callers take turns, and each one's entries keep their order. So a caller's first entry
 * waits for at most one of each other caller's. An empty one holds no memory. One thread at a time. */
#pragma once

#include <sys/queue.h>

#include "router/callers/id_tree.h"

/* Its owner fills the first two. */
struct rotation_entry {
    void *owner;
    size_t bytes;

    TAILQ_ENTRY(rotation_entry) link;
    struct rotation_line *line; /* NULL unless it waits. */
};

struct rotation {
    struct id_tree lines;
    TAILQ_HEAD(, rotation_line) turns;
};

/* It must not move afterwards. */
void rotation_init(struct rotation *rotation);

void rotation_push(struct rotation *rotation, struct rotation_entry *entry, uint64_t caller_id);
void rotation_remove(struct rotation *rotation, struct rotation_entry *entry);

/* Removes the next entry, and returns its owner. NULL if there is none. */
void *rotation_pop(struct rotation *rotation);

/* The sum of the caller's entries' `bytes`. */
size_t rotation_bytes(const struct rotation *rotation, uint64_t caller_id);
