#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

#include "common/check.h"
#include "common/memory.h"
#include "router/engine/mailbox.h"
#include "router/observe/progress.h"
#include "router/request/reply.h"

static const struct share_bounds open_bounds = {MAX_OPEN_REQUESTS, MAX_ALL_OPEN_REQUESTS, 1};

struct stream {
    TAILQ_ENTRY(stream) link;
    struct mailbox *mailbox;
    struct request *request;
    size_t bound_bytes; /* Its share of the mailbox's budget. */
    struct job *job;
    struct stream_waker waker;
    struct progress progress; /* The engine's thread only. */
    struct fingerprint fingerprint;

    /* Under the mailbox's mutex: */
    struct chunk_queue chunks;
    size_t queued_bytes;
    struct error failure;
    bool posted, is_new, full, reader_waits, holds_place;
    bool released, closed; /* By the reader, and by the engine. The later of the two frees it. */
};

struct mailbox {
    pthread_mutex_t mutex;
    int bell;
    TAILQ_HEAD(, stream) posted;
    uint32_t open_count;
    struct shares places;
    struct memory_budget *budget;
};

struct mailbox *mailbox_create(struct memory_budget *budget)
{
    struct mailbox *mailbox = NEW(struct mailbox);
    mailbox->budget = budget;
    pthread_mutex_init(&mailbox->mutex, NULL);
    mailbox->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    CHECK(mailbox->bell >= 0);
    TAILQ_INIT(&mailbox->posted);
    return mailbox;
}

void mailbox_destroy(struct mailbox *mailbox)
{
    CHECK(mailbox->open_count == 0 && TAILQ_EMPTY(&mailbox->posted));
    close(mailbox->bell);
    pthread_mutex_destroy(&mailbox->mutex);
    free(mailbox);
}

int mailbox_descriptor(const struct mailbox *mailbox)
{
    return mailbox->bell;
}

void mailbox_ring(struct mailbox *mailbox)
{
    eventfd_write(mailbox->bell, 1);
}

void mailbox_silence(struct mailbox *mailbox)
{
    eventfd_t rings;
    eventfd_read(mailbox->bell, &rings);
}

/* Under the mutex. */
static void post(struct stream *stream)
{
    if (stream->posted || stream->closed) return;
    stream->posted = true;
    TAILQ_INSERT_TAIL(&stream->mailbox->posted, stream, link);
    mailbox_ring(stream->mailbox);
}

static const struct caller *caller_of(const struct stream *stream)
{
    return &stream->request->origin.caller;
}

/* Under the mutex. */
static bool has_room(struct mailbox *mailbox, const struct caller *caller, uint32_t count, struct error *err)
{
    const uint32_t limit = caller->limits.open_requests;
    if (limit && count > limit)
        return error_set(err, ERROR_INVALID,
                         "the batch has %u prompts, but this caller's limit on open requests is %u", count,
                         limit);
    if (limit && shares_held(&mailbox->places, caller) + count > limit)
        return error_set(err, ERROR_EXHAUSTED, "this caller is at its limit of %u open requests", limit);
    if (shares_have_room(&mailbox->places, open_bounds, caller, count)) return true;
    memory_budget_note_refusal(mailbox->budget);
    return error_set(err, ERROR_UNAVAILABLE, "the server is full: it has %u open requests",
                     mailbox->open_count);
}

bool mailbox_has_room(struct mailbox *mailbox, const struct caller *caller, uint32_t count, struct error *err)
{
    pthread_mutex_lock(&mailbox->mutex);
    const bool ok = has_room(mailbox, caller, count, err);
    pthread_mutex_unlock(&mailbox->mutex);
    return ok;
}

/* Under the mutex. */
static void give_up_place(struct stream *stream)
{
    if (stream->holds_place) shares_change(&stream->mailbox->places, open_bounds, caller_of(stream), -1);
    stream->holds_place = false;
}

struct stream *mailbox_open(struct mailbox *mailbox, struct request *request, struct job *job,
                            struct stream_waker waker, struct error *err)
{
    const struct caller *caller = &request->origin.caller;
    const size_t bound_bytes = reply_memory_bound(request);
    struct stream *stream = NULL;
    pthread_mutex_lock(&mailbox->mutex);
    if (has_room(mailbox, caller, 1, err) &&
        memory_budget_take_request(mailbox->budget, caller, bound_bytes, err)) {
        stream = NEW(struct stream);
        *stream = (struct stream){.mailbox = mailbox,
                                  .request = request,
                                  .bound_bytes = bound_bytes,
                                  .job = job,
                                  .waker = waker,
                                  .is_new = true,
                                  .reader_waits = true,
                                  .holds_place = true};
        shares_change(&mailbox->places, open_bounds, caller, 1);
        mailbox->open_count++;
        post(stream);
    }
    pthread_mutex_unlock(&mailbox->mutex);
    return stream;
}

uint32_t mailbox_open_count(struct mailbox *mailbox)
{
    pthread_mutex_lock(&mailbox->mutex);
    const uint32_t count = mailbox->open_count;
    pthread_mutex_unlock(&mailbox->mutex);
    return count;
}

/* Under the mutex. */
static void unpost(struct stream *stream)
{
    if (stream->posted) TAILQ_REMOVE(&stream->mailbox->posted, stream, link);
    stream->posted = false;
}

bool mailbox_is_empty(struct mailbox *mailbox)
{
    pthread_mutex_lock(&mailbox->mutex);
    const bool empty = TAILQ_EMPTY(&mailbox->posted);
    pthread_mutex_unlock(&mailbox->mutex);
    return empty;
}

bool mailbox_next(struct mailbox *mailbox, struct mail *mail)
{
    pthread_mutex_lock(&mailbox->mutex);
    struct stream *stream = TAILQ_FIRST(&mailbox->posted);
    if (stream) {
        *mail = (struct mail){stream, stream->job, stream->is_new, stream->released, stream->full};
        stream->is_new = false;
        unpost(stream);
    }
    pthread_mutex_unlock(&mailbox->mutex);
    return stream != NULL;
}

bool stream_deliver(struct stream *stream, struct chunk_queue chunks, const struct error *failure)
{
    const bool has_news = chunks.first || failure->kind != ERROR_NONE;
    pthread_mutex_lock(&stream->mailbox->mutex);
    while (chunks.first) {
        stream->queued_bytes += chunk_bytes(chunks.first);
        chunk_queue_push(&stream->chunks, chunk_queue_pop(&chunks));
    }
    if (failure->kind != ERROR_NONE) stream->failure = *failure;
    stream->full |= stream->queued_bytes >= FULL_STREAM_BYTES;
    const bool full = stream->full;
    if (has_news && stream->reader_waits && !stream->released) {
        stream->reader_waits = false;
        stream->waker.wake(stream->waker.context);
    }
    pthread_mutex_unlock(&stream->mailbox->mutex);
    return full;
}

struct chunk *stream_take(struct stream *stream, struct error *err)
{
    err->kind = ERROR_NONE;
    pthread_mutex_lock(&stream->mailbox->mutex);
    struct chunk *chunk = chunk_queue_pop(&stream->chunks);
    if (chunk)
        stream->queued_bytes -= chunk_bytes(chunk);
    else if (stream->failure.kind != ERROR_NONE)
        *err = stream->failure;
    else
        stream->reader_waits = true;
    if (chunk && chunk->ends_reply) {
        const size_t kept_bytes = request_bytes(stream->request);
        memory_budget_return_request(stream->mailbox->budget, caller_of(stream),
                                     stream->bound_bytes - kept_bytes);
        stream->bound_bytes = kept_bytes;
        /* Its client may send the next request before this stream is released. */
        if (!stream->request->follows && stream->request->follower_count == 0) give_up_place(stream);
    }
    if (stream->full && stream->queued_bytes < FULL_STREAM_BYTES / 2) {
        stream->full = false;
        post(stream);
    }
    pthread_mutex_unlock(&stream->mailbox->mutex);
    return chunk;
}

const struct request *stream_request(const struct stream *stream)
{
    return stream->request;
}

size_t stream_bound_bytes(const struct stream *stream)
{
    return stream->bound_bytes;
}

const char *stream_fingerprint(const struct stream *stream)
{
    return stream->fingerprint.text;
}

void stream_set_fingerprint(struct stream *stream, struct fingerprint fingerprint)
{
    if (!stream->fingerprint.text[0]) stream->fingerprint = fingerprint;
}

struct progress *stream_progress(struct stream *stream)
{
    return &stream->progress;
}

static void destroy(struct stream *stream)
{
    chunk_queue_clear(&stream->chunks);
    request_destroy(stream->request);
    free(stream);
}

void stream_release(struct stream *stream)
{
    struct mailbox *mailbox = stream->mailbox;
    pthread_mutex_lock(&mailbox->mutex);
    stream->released = true;
    mailbox->open_count--;
    give_up_place(stream);
    memory_budget_return_request(mailbox->budget, caller_of(stream), stream->bound_bytes);
    post(stream);
    const bool last = stream->closed;
    /* Freed here, since the engine's thread is often the last to let go, and all streams wait for it. */
    struct chunk_queue unread = stream->chunks;
    stream->chunks = (struct chunk_queue){0};
    pthread_mutex_unlock(&mailbox->mutex);
    chunk_queue_clear(&unread);
    if (last) destroy(stream);
}

void stream_close(struct stream *stream)
{
    struct mailbox *mailbox = stream->mailbox;
    pthread_mutex_lock(&mailbox->mutex);
    stream->closed = true;
    unpost(stream);
    const bool last = stream->released;
    pthread_mutex_unlock(&mailbox->mutex);
    if (last) destroy(stream);
}
