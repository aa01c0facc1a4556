#include "router/request/request.h"

#include "common/memory.h"
#include "common/numbers.h"

struct ids ids_copy(const uint32_t *ids, size_t count, struct arena *arena)
{
    const struct span copy = arena_copy(arena, (struct span){(const char *)ids, count * sizeof *ids});
    return (struct ids){(const uint32_t *)copy.data, (uint32_t)count};
}

void request_set_origin(struct request *request, const struct origin *origin)
{
    /* The caller comes first and has a fixed size, so no salt of a client's can spell another caller. */
    struct buffer salt = {0};
    buffer_append(&salt, (struct span){(const char *)&origin->caller.id, sizeof origin->caller.id});
    buffer_append(&salt, request->cache_salt);
    request->cache_salt = arena_copy(&request->arena, buffer_span(&salt));
    request->origin = *origin;
    request->origin.caller.weight = MAX(origin->caller.weight, 1);
    buffer_free(&salt);
}

void request_lead(struct request *first, struct request *other)
{
    const uint32_t most = MIN(first->prompt.count - first->unshared_tokens, other->prompt.count - 1);
    uint32_t shared = 0;
    while (shared < most && first->prompt.ids[shared] == other->prompt.ids[shared]) shared++;
    first->unshared_tokens = first->prompt.count - shared;
    first->follower_count++;
    first->follower_tokens += other->prompt.count;
    other->follows = true;
}

struct request *request_borrow(struct request *shared)
{
    struct request *request = memory_duplicate(shared, sizeof *shared);
    request->arena = (struct arena){0};
    request->shared = shared;
    request->borrowers = 0;
    shared->borrowers++;
    return request;
}

void request_destroy(struct request *request)
{
    if (!request || request->borrowers-- > 0) return;
    grammar_release(request->grammar);
    grammar_release(request->call_grammar);
    request_destroy(request->shared);
    arena_free(&request->arena);
    free(request);
}
