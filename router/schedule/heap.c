#include "router/schedule/heap.h"

#include <stdbool.h>

#include "common/memory.h"

void heap_free(struct heap *heap)
{
    free(heap->nodes);
    *heap = (struct heap){0};
}

static bool precedes(const struct heap_node *node, const struct heap_node *other)
{
    return node->key != other->key ? node->key < other->key : node->order < other->order;
}

static struct heap_node *node_at(const struct heap *heap, size_t place)
{
    return heap->nodes[place - 1];
}

static void put(struct heap *heap, struct heap_node *node, size_t place)
{
    heap->nodes[place - 1] = node;
    node->place = place;
}

/* Puts the node where it belongs, starting from a place that is vacant. */
static void settle(struct heap *heap, struct heap_node *node, size_t place)
{
    for (; place > 1 && precedes(node, node_at(heap, place / 2)); place /= 2)
        put(heap, node_at(heap, place / 2), place);
    for (size_t child; (child = 2 * place) <= heap->count; place = child) {
        child += child < heap->count && precedes(node_at(heap, child + 1), node_at(heap, child));
        if (!precedes(node_at(heap, child), node)) break;
        put(heap, node_at(heap, child), place);
    }
    put(heap, node, place);
}

void heap_set(struct heap *heap, struct heap_node *node, double key)
{
    if (node->place == 0) {
        heap->nodes =
            memory_reserve(heap->nodes, &heap->capacity, heap->count + 1, sizeof(struct heap_node *));
        node->place = ++heap->count;
        node->order = heap->added++;
    }
    node->key = key;
    settle(heap, node, node->place);
}

void heap_remove(struct heap *heap, struct heap_node *node)
{
    if (node->place == 0) return;
    struct heap_node *last = node_at(heap, heap->count--);
    if (last != node) settle(heap, last, node->place);
    node->place = 0;
}
