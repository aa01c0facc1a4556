/* Carries one request's chunks from the engine's thread to the thread that sends them. While too many
 * wait here, the request is paused, so a slow reader holds up nobody else. */
#pragma once

#include "common/error.h"
#include "router/request/chunk.h"

struct stream;

/* Called on the engine's thread when stream_take has something new after it returned NULL, and once
 * for the first chunk. It must be quick and must not call into the stream. */
struct stream_waker {
    void (*wake)(void *context);
    void *context;
};

/* The next chunk, which the caller owns. NULL if there is none yet, with ERROR_NONE, or if the
 * request has failed. No chunk follows one with `ends_reply`. */
struct chunk *stream_take(struct stream *stream, struct error *err);

/* Valid until the stream is released. */
const struct request *stream_request(const struct stream *stream);

/* The most memory that it and its request can hold. */
size_t stream_bound_bytes(const struct stream *stream);

/* That of the weights that it runs on, once it has given a chunk. Valid until the stream is released. */
const char *stream_fingerprint(const struct stream *stream);

/* Cancels the request unless it has ended. Once this returns, the waker is not called again. */
void stream_release(struct stream *stream);
