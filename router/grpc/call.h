/* One call, over gRPC's C core. All is done under the mutex of its queues, unless it says otherwise. */
#pragma once

#include <grpc/grpc.h>
#include <protobuf-c/protobuf-c.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "router/access/access.h"
#include "router/engine/engine.h"
#include "router/grpc/queues.h"
#include "router/grpc/relay.h"
#include "router/request/task_pool.h"

struct call;

/* What a service does with a call. Its `state` is zeroed memory of `state_bytes`. */
struct method {
    const char *path;
    size_t state_bytes;
    bool needs_no_key, needs_admin_key;
    bool reads_many; /* The client's end of its messages ends the call with OK, not with an error. */
    /* It may read while its task runs, and has no on_message: on_ready finds has_message or has_ended. */
    bool reads_ahead;
    void (*on_message)(struct call *);
    /* The call can write, and something has happened: a write or a task is done, or call_wake was called. */
    void (*on_ready)(struct call *);
    /* The call is over and has no task running; may be NULL. Nothing may wake it afterwards, unless this
     * starts a task, after which it is called again. */
    void (*on_close)(struct call *);
    const void *detail; /* For functions that several methods share. */
};

struct method_list {
    const struct method *methods;
    size_t count;
};

/* What all calls share. */
struct call_context {
    const struct access *access;
    struct engine *engine;
    struct spool *spool; /* May be NULL. */
    struct task_pool *tasks;
    const struct reflection *reflection;
    struct relay *relay;
    struct queues queues;
    struct budget budget;
    uint32_t receive_seconds, health_watches, uploads;
    TAILQ_HEAD(, call) calls;
    bool stopping;
};

enum call_event {
    CALL_ARRIVED,
    CALL_READ,
    CALL_WRITTEN,
    CALL_WOKEN,
    CALL_TASK_DONE,
    CALL_FINISHED,
    CALL_CLOSED,
    CALL_EVENT_COUNT
};

/* What the completion queue hands back. */
struct call_tag {
    struct call *call;
    enum call_event event;
};

struct call {
    TAILQ_ENTRY(call) link;
    struct call_context *context;
    const struct method *method;
    struct origin origin;
    void *state;

    struct queue *queue;
    grpc_call *handle;
    grpc_call_details details;
    grpc_metadata_array headers;
    grpc_metadata trailers[3];
    size_t trailer_count;
    grpc_byte_buffer *received, *sending;
    struct claim claim;         /* For `received`. */
    double read_began_seconds;  /* 0 unless a message is awaited. */
    double write_began_seconds; /* 0 unless the client has one to read. */
    struct call_tag tags[CALL_EVENT_COUNT];
    atomic_int awaited; /* Events that have yet to come. The last one frees the call. */
    void (*task)(struct call *);
    struct task pool_task;
    atomic_bool task_done; /* Publishes the task's writes; ThreadSanitizer cannot see gRPC's queue do so. */
    int cancelled;
    bool has_message, has_ended, headers_sent, finished, closed;
};

/* ---- For the server */

/* Asks for the next call; CALL_ARRIVED comes when there is one, or when the server stops. */
void call_await(struct call_context *context, grpc_server *server);

/* `method` is NULL if the path is unknown. */
void call_begin(struct call *call, const struct method *method);

/* Its name at the meter. */
struct span call_ticket(const struct call *call);

void call_handle(struct call_tag *tag, bool succeeded);

/* Ends the calls whose message has taken too long. */
void call_expire_reads(struct call_context *context, double now_seconds);

/* Ends the calls whose unread replies keep others out of the memory budget. */
void call_expire_writes(struct call_context *context);

/* ---- For services */

void call_read(struct call *call);

/* The message that was read, in `arena`. Also from the call's task. */
void *call_unpack(struct call *call, const ProtobufCMessageDescriptor *type, struct arena *arena,
                  struct error *err);

/* A message that still counts as arriving. A zeroed one is none. */
struct taken_message {
    grpc_byte_buffer *bytes;
    struct claim claim;
};

/* Takes the message that was read. The limits on one message then apply to the next afresh. */
struct taken_message call_take_message(struct call *call);

/* Any thread. */
void taken_message_drop(struct taken_message *message);
void *unpack_message(grpc_byte_buffer *received, size_t most_bytes, const ProtobufCMessageDescriptor *type,
                     struct arena *arena, struct error *err);
grpc_slice pack_message(const ProtobufCMessage *message);

/* Takes over the slice. One write at a time: the next may follow in on_ready. */
void call_write(struct call *call, grpc_slice message);

/* One, before call_finish. `key` must be a constant. Bytes that are not ASCII become question marks. */
void call_add_trailer(struct call *call, const char *key, const char *value);

/* NULL is OK. It may follow a write at once. */
void call_finish(struct call *call, const struct error *err);

/* Runs `task` on the task pool, to read the message, and then on_ready. Until then, no other function of the
 * method is called. If the call ends first, the task is dropped or told to stop. */
bool call_run_task(struct call *call, void (*task)(struct call *), struct error *err);

/* The same, for what follows. */
void call_run_later_task(struct call *call, void (*task)(struct call *), enum lane lane);

/* Any thread, until on_close has returned for the last time. */
void call_wake(struct call *call);
