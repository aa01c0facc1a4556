/* Where a request came from, as its headers tell. */
#pragma once

#include <stdint.h>

#include "common/span.h"
#include "router/callers/caller.h"

enum { MAX_REQUEST_ID_BYTES = 128, TRACE_ID_BYTES = 32 };

struct origin {
    const char *api; /* "grpc" or "http" */
    double arrived_seconds;
    struct caller caller;
    uint32_t key_line;                         /* That of its API key. 0 if the server has no keys. */
    char request_id[MAX_REQUEST_ID_BYTES + 1]; /* Visible ASCII, so it can go back in a header. */
    char trace_id[TRACE_ID_BYTES + 1];         /* Empty if there is none. */
};

/* From the values of x-request-id and traceparent, which are empty if absent. A bad one is ignored, since
 * proxies add them without the client's say; a request without an id gets a random one. */
struct origin origin_from_headers(const char *api, struct span request_id, struct span traceparent);
