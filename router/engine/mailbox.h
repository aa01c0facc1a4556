/* The engine's end of the streams: which of them need its attention, and how chunks get into them. */
#pragma once

#include "router/engine/stream.h"
#include "router/request/memory_budget.h"
#include "router/request/served_model.h"

/* Of one caller, and of all. docs/api.md lists these. */
enum { MAX_OPEN_REQUESTS = 4096, MAX_ALL_OPEN_REQUESTS = 16384 };

struct job;
struct mailbox;
struct progress;

/* Its streams count against `budget`, which must outlive it. */
struct mailbox *mailbox_create(struct memory_budget *budget);

/* Both ends of every stream must have let go of it. */
void mailbox_destroy(struct mailbox *mailbox);

/* Becomes readable when there is mail, until mailbox_silence. */
int mailbox_descriptor(const struct mailbox *mailbox);
void mailbox_ring(struct mailbox *mailbox);
void mailbox_silence(struct mailbox *mailbox);

/* Any thread. Whether the caller could open this many more streams now. */
bool mailbox_has_room(struct mailbox *mailbox, const struct caller *caller, uint32_t count,
                      struct error *err);

/* Any thread. Opens a stream, which then owns `request`, and posts it to the engine. */
struct stream *mailbox_open(struct mailbox *mailbox, struct request *request, struct job *job,
                            struct stream_waker waker, struct error *err);

/* Any thread. The streams that their readers have not released. */
uint32_t mailbox_open_count(struct mailbox *mailbox);

/* A stream that is new, has been released, or has room again. */
struct mail {
    struct stream *stream;
    struct job *job;
    bool is_new, released, full;
};

bool mailbox_is_empty(struct mailbox *mailbox);

/* False if there is none. */
bool mailbox_next(struct mailbox *mailbox, struct mail *mail);

/* Hands chunks to the reader, followed by `failure` unless that is ERROR_NONE. Returns whether the
 * stream is now full; if so, mail comes when it has room again. */
bool stream_deliver(struct stream *stream, struct chunk_queue chunks, const struct error *failure);

/* Before the first chunk. Only the first call counts. */
void stream_set_fingerprint(struct stream *stream, struct fingerprint fingerprint);

/* Room for what the engine has counted of the request. */
struct progress *stream_progress(struct stream *stream);

/* The engine lets go of the stream, and gets no more mail for it. */
void stream_close(struct stream *stream);
