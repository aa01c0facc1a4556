/* Finds what is kept for a caller, by its id. An entry is a struct that begins with `uint64_t id`. A zeroed
 * tree is empty, and an empty one holds no memory. One thread at a time. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Ids are hashes, so a search among thousands takes a step or two, and few even if they were chosen to meet.
 */
enum { ID_TREE_ROOTS = 256 };

struct id_tree {
    void *roots[ID_TREE_ROOTS];
    uint32_t count;
};

/* NULL if there is none. */
void *id_tree_find(const struct id_tree *tree, uint64_t id);

/* For an id that has no entry. The rest of the entry is zeroed. */
void *id_tree_add(struct id_tree *tree, uint64_t id, size_t entry_bytes);

/* Frees the entry. */
void id_tree_remove(struct id_tree *tree, void *entry);

void id_tree_clear(struct id_tree *tree);
