#include "router/callers/id_tree.h"

#include <search.h>

#include "common/check.h"
#include "common/memory.h"

static int compare_ids(const void *left, const void *right)
{
    const uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

void *id_tree_find(const struct id_tree *tree, uint64_t id)
{
    void *const *found = tfind(&id, &tree->roots[id % ID_TREE_ROOTS], compare_ids);
    return found ? *found : NULL;
}

void *id_tree_add(struct id_tree *tree, uint64_t id, size_t entry_bytes)
{
    uint64_t *entry = memory_allocate(1, entry_bytes);
    *entry = id;
    void *const *placed = tsearch(entry, &tree->roots[id % ID_TREE_ROOTS], compare_ids);
    CHECK(placed && *placed == entry);
    tree->count++;
    return entry;
}

void id_tree_remove(struct id_tree *tree, void *entry)
{
    tdelete(entry, &tree->roots[*(const uint64_t *)entry % ID_TREE_ROOTS], compare_ids);
    tree->count--;
    free(entry);
}

void id_tree_clear(struct id_tree *tree)
{
    for (int i = 0; i < ID_TREE_ROOTS; i++) tdestroy(tree->roots[i], free);
    *tree = (struct id_tree){0};
}
