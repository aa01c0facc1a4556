/* Asks for memory ahead of its use. A loop that does only this has many cache misses under way at once,
 * where a loop that uses the memory waits for one after another. */
#pragma once

#include <stddef.h>

static inline void prefetch(const void *memory, size_t bytes)
{
    enum { LINE_BYTES = 64 };
    const char *first = memory;
    for (size_t at = 0; at < bytes; at += LINE_BYTES) __builtin_prefetch(first + at);
    if (bytes > 0) __builtin_prefetch(first + bytes - 1);
    __asm__ volatile(""); /* GCC drops the calls of a function that does nothing but prefetch. */
}
