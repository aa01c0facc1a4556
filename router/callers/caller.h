/* Whose request it is. Callers share the server by weight, and share no cached prefix. Each request carries a
 * copy, so a reload of the files changes nothing under it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* docs/callers.md lists these. */
enum { MAX_CALLER_NAME_BYTES = 255, MAX_CALLER_WEIGHT = 1000 };

/* 0 is no limit. */
struct caller_limits {
    uint32_t open_requests, requests_per_minute, tokens_per_minute;
};

struct caller {
    uint64_t id;     /* The same on every replica and after every reload. 0 for the anonymous one. */
    uint32_t weight; /* From 1. A reload may change it, so a caller's latest request has the say. */
    struct caller_limits limits;
    bool is_listed;                       /* The file of keys or of callers has its name. */
    char name[MAX_CALLER_NAME_BYTES + 1]; /* UTF-8 without control characters; empty for the anonymous one. */
};
