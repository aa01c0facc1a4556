/* Many allocations with one lifetime. A zeroed arena is ready for use. One thread at a time. */
#pragma once

#include "common/span.h"

struct arena {
    struct arena_page *pages;
    size_t used_bytes; /* All that has been handed out, for callers that enforce a limit. */
};

/* Zeroed, and aligned for any standard type; never NULL. */
__attribute__((returns_nonnull)) void *arena_allocate(struct arena *arena, size_t count,
                                                      size_t element_bytes);
#define ARENA_NEW(arena, type) ((type *)arena_allocate(arena, 1, sizeof(type)))
#define ARENA_ARRAY(arena, type, count) ((type *)arena_allocate(arena, count, sizeof(type)))

/* A NUL follows the copy. */
struct span arena_copy(struct arena *arena, struct span bytes);

__attribute__((format(printf, 2, 3))) const char *arena_format(struct arena *arena, const char *format, ...);

/* Ends every allocation but keeps some room, so that the next ones of a usual size need no malloc. */
void arena_clear(struct arena *arena);

/* Frees every allocation, and leaves the arena ready for use. */
void arena_free(struct arena *arena);
