#include "router/request/request.h"

#include <stdlib.h>

void request_set_origin(struct request *request, const struct origin *origin)
{
    /* The caller comes first and has a fixed size, so no salt of a client's can spell another caller. */
    struct buffer salt = {0};
    buffer_append(&salt, (struct span){(const char *)&origin->key_line, sizeof origin->key_line});
    buffer_append(&salt, request->cache_salt);
    request->cache_salt = arena_copy(&request->arena, buffer_span(&salt));
    request->origin = *origin;
    buffer_free(&salt);
}

void request_destroy(struct request *request)
{
    if (!request) return;
    arena_free(&request->arena);
    free(request);
}
