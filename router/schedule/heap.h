/* A priority queue of nodes that lie within other structs, and whose keys may change. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Both start as zeros. A node is in one heap at most. */
struct heap_node {
    double key;
    uint64_t order;
    size_t place; /* From 1; 0 while it is in no heap. */
};

struct heap {
    struct heap_node **nodes;
    size_t count, capacity;
    uint64_t added;
};

void heap_free(struct heap *heap);

/* Adds the node, or changes its key. */
void heap_set(struct heap *heap, struct heap_node *node, double key);

/* Does nothing to a node that is in no heap. */
void heap_remove(struct heap *heap, struct heap_node *node);

/* The one with the least key, and of those the first that was added. NULL if there is none. */
static inline struct heap_node *heap_top(const struct heap *heap)
{
    return heap->count > 0 ? heap->nodes[0] : NULL;
}

/* The struct that has the node at this offset. NULL without a node. */
static inline void *heap_owner(struct heap_node *node, size_t offset)
{
    return node ? (char *)node - offset : NULL;
}

#define HEAP_OWNER(node, type, member) ((type *)heap_owner(node, offsetof(type, member)))
