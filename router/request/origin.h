/* Where a request came from, as its headers tell. */
#pragma once

#include <stdint.h>

#include "common/span.h"

enum { MAX_REQUEST_ID_BYTES = 128, TRACE_ID_BYTES = 32 };
enum { MAX_CALLER_NAME_BYTES = 255, MAX_CALLER_WEIGHT = 1000 };

/* Whose request it is. Callers share the server by weight, and share no cached prefix. */
struct caller {
    uint64_t id;     /* The same on every replica and after every reload. 0 for the anonymous one. */
    uint32_t weight; /* From 1. A reload may change it, so a caller's latest request has the say. */
    char name[MAX_CALLER_NAME_BYTES + 1]; /* UTF-8 without control characters; empty for the anonymous one. */
};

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
