#include "common/arena.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>

#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"

/* AddressSanitizer sees only whole pages, unless it is told which bytes of them are handed out. */
#if defined(__SANITIZE_ADDRESS__)
#define UNDER_ASAN 1
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define UNDER_ASAN 1
#endif
#endif
#ifdef UNDER_ASAN
#include <sanitizer/asan_interface.h>
enum { GUARD_BYTES = alignof(max_align_t) };
#else
#define ASAN_POISON_MEMORY_REGION(memory, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(memory, bytes) ((void)0)
enum { GUARD_BYTES = 0 };
#endif

/* Pages grow with the arena, so that a small one is cheap and a large one makes few of them. */
enum { SMALLEST_PAGE_BYTES = 512, LARGEST_PAGE_BYTES = 256 << 10 };

struct arena_page {
    struct arena_page *next;
    size_t used_bytes, bytes;
    alignas(max_align_t) char data[];
};

static struct arena_page *add_page(struct arena *arena, size_t needed_bytes)
{
    const size_t usual_bytes = MIN(MAX(arena->used_bytes, SMALLEST_PAGE_BYTES), LARGEST_PAGE_BYTES);
    const bool dedicated = needed_bytes > LARGEST_PAGE_BYTES / 4;
    const size_t bytes = dedicated ? needed_bytes : MAX(needed_bytes, usual_bytes);
    struct arena_page *page = memory_allocate(1, sizeof *page + bytes);
    page->bytes = bytes;
    ASAN_POISON_MEMORY_REGION(page->data, bytes);
    /* A large allocation goes behind the first page, whose free room is still of use. */
    struct arena_page **place = dedicated && arena->pages ? &arena->pages->next : &arena->pages;
    page->next = *place;
    *place = page;
    return page;
}

void *arena_allocate(struct arena *arena, size_t count, size_t element_bytes)
{
    size_t bytes;
    CHECK(!__builtin_mul_overflow(count, element_bytes, &bytes) && bytes < (size_t)1 << 48);
    bytes = ROUND_UP(bytes, alignof(max_align_t));
    struct arena_page *page = arena->pages;
    if (!page || page->bytes - page->used_bytes < bytes + GUARD_BYTES)
        page = add_page(arena, bytes + GUARD_BYTES);
    void *memory = page->data + page->used_bytes;
    ASAN_UNPOISON_MEMORY_REGION(memory, count * element_bytes);
    page->used_bytes += bytes + GUARD_BYTES;
    arena->used_bytes += bytes;
    return memory;
}

struct span arena_copy(struct arena *arena, struct span bytes)
{
    char *copy = arena_allocate(arena, bytes.size + 1, 1);
    if (bytes.size) memcpy(copy, bytes.data, bytes.size);
    return (struct span){copy, bytes.size};
}

const char *arena_format(struct arena *arena, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    const int size = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    CHECK(size >= 0);
    char *text = arena_allocate(arena, (size_t)size + 1, 1);
    va_start(arguments, format);
    vsnprintf(text, (size_t)size + 1, format, arguments);
    va_end(arguments);
    return text;
}

void arena_clear(struct arena *arena)
{
    struct arena_page *page = arena->pages;
    if (page && !page->next && page->bytes <= LARGEST_PAGE_BYTES) {
        ASAN_UNPOISON_MEMORY_REGION(page->data, page->used_bytes);
        memset(page->data, 0, page->used_bytes);
        ASAN_POISON_MEMORY_REGION(page->data, page->used_bytes);
        page->used_bytes = arena->used_bytes = 0;
    } else if (page) {
        const size_t bytes = MIN(2 * arena->used_bytes, LARGEST_PAGE_BYTES);
        arena_free(arena);
        add_page(arena, bytes);
    }
}

void arena_free(struct arena *arena)
{
    for (struct arena_page *page = arena->pages, *next; page; page = next) {
        next = page->next;
        free(page);
    }
    *arena = (struct arena){0};
}
