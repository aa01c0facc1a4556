/* What a request that failed means, and whether to send it again, by the rules of huggingface_hub. */
#pragma once

#include <curl/curl.h>

#include "cli/hub/environment.h"
#include "common/span.h"

struct setback {
    enum {
        SETBACK_LASTING,     /* The same request would fail again. */
        SETBACK_NO_FILE,     /* The hub itself says so. */
        SETBACK_NO_REVISION, /* Likewise. */
        SETBACK_BARE_404,    /* A mirror that lacks the file, or a proxy that hides it. */
        SETBACK_BUSY,        /* A status that may pass. */
        SETBACK_BROKEN,      /* No connection, or one that broke or stalled. */
    } kind;
    long wait_seconds; /* What the hub asks for; 0 if it does not say. */
};

/* Whether another attempt could succeed. */
bool setback_may_pass(struct setback setback);

/* Both fill `err`. `cause` is libcurl's account, and `page` the beginning of the response's body. */
struct setback setback_of_transport(CURLcode result, const char *cause, struct error *err);
struct setback setback_of_status(CURL *curl, struct span page, const struct hub_environment *environment,
                                 struct error *err);

/* A series of attempts at one thing. */
struct retries {
    const char *label;
    bool downloading; /* A connection that breaks is then made again each second. */
    int failures;     /* So far; progress may set it back to 0. */
};

/* After a failure that `err` describes, waits until another attempt is due. Returns false if none is. */
bool retries_wait(struct retries *retries, struct setback setback, struct error *err);

/* Of the last response; empty if it has no such header. Valid until the next call. */
const char *response_header(CURL *curl, const char *name);
long response_status(CURL *curl);
