/* The memory and the effort that one schema may take, and tables that live as long. One thread. */
#pragma once

#include <stdint.h>

#include "common/arena.h"

/* A zeroed one is ready for use. Once it is exhausted it stays so, and all results are void. */
struct work {
    struct arena arena;
    uint64_t steps;
    uint32_t depth;
    bool exhausted;
};

/* Both return whether the work may go on. A work_enter that succeeds needs its work_leave. */
bool work_spend(struct work *work, uint64_t steps);
bool work_enter(struct work *work);
void work_leave(struct work *work);

/* Makes room for one more element in an array that only this has allocated, and returns the array. */
void *work_grow(struct work *work, void *items, size_t count, size_t element_bytes);
// NOLINTBEGIN(bugprone-sizeof-expression): elements and keys may be pointers.
#define WORK_PUSH(work, items, count) \
    ((items) = work_grow(work, items, count, sizeof *(items)), &(items)[(count)++])

/* Maps bytes to pointers. A zeroed one is empty. */
struct table {
    struct table_entry **buckets;
    size_t count, capacity;
};

#define BYTES_OF(value) ((struct span){(const char *)&(value), sizeof(value)})
// NOLINTEND(bugprone-sizeof-expression)

/* NULL if the key is absent. */
void *table_find(const struct table *table, struct span key);

/* The place of the key's value, which is NULL at first. It does not move. */
void **table_place(struct work *work, struct table *table, struct span key);
