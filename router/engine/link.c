#include "router/engine/link.h"

#include <errno.h>
#include <sched.h>
#include <zmq.h>

#include "common/bounds.h"
#include "common/buffer.h"
#include "common/check.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/message.h"
#include "common/numbers.h"
#include "common/pulse.h"
#include "common/version.h"

/* ZeroMQ's own thread in a worker answers heartbeats. They watch the connection, and the pulse the work. */
enum { HEARTBEAT_MILLISECONDS = 1000, SILENCE_MILLISECONDS = 12000 };

static const char MONITOR_ENDPOINT[] = "inproc://disconnections";

struct rank {
    struct buffer identity; /* Empty until it says hello. */
    int descriptor;         /* Of its connection, by which the monitor knows it. */
};

/* What has come back of one plan. */
struct answers {
    uint64_t step; /* 0 if there is no such plan. */
    uint64_t token_hash;
    bool answered[MAX_RANKS];
    uint32_t answered_count;
    bool mismatch;
    Lockstep__Worker__V1__Result *result;
    zmq_msg_t rows;
    struct arena arena;
};

/* What the ranks have said of the last STAGE order. */
struct staged {
    uint64_t number;
    uint32_t awaited_count;
    uint64_t files_stamp;
    struct weights_sum weights;
};

struct link {
    const struct settings *settings;
    void *context, *socket, *monitor;
    char *weights_folder; /* NULL until the first switch. */
    double next_pulse_seconds;
    struct staged staged;
    uint32_t rank_count;
    struct rank ranks[MAX_RANKS];

    uint64_t group;
    uint32_t greeted_count;
    struct weights_sum weights;
    struct buffer arithmetic; /* Of the first rank to say hello. */
    Lockstep__Worker__V1__Hello *hello;
    bool announce_ready;

    struct arena hello_arena;

    /* The workers wait from a result to the next plan, and the first malloc of that time would sort all the
     * chunks that the front ends have freed. So the memory for both messages is taken beforehand. */
    struct arena reply_arena;
    uint8_t *plan_room;
    size_t plan_room_bytes;
    /* Held, since ZeroMQ's thread would free it before writing, and wait for this thread's heap to do so. */
    zmq_msg_t sent_plan;

    /* By step, modulo their number. Each rank answers in order, so they are completed in order. */
    struct answers answers[MAX_OPEN_STEPS];
    struct answers *completed;
};

/* What a ROUTER socket makes of one message. */
enum { FRAME_IDENTITY, FRAME_REPLY, FRAME_ROWS, FRAME_COUNT };

struct received {
    zmq_msg_t parts[FRAME_COUNT];
    struct span frames[FRAME_COUNT];
};

static void open_sockets(struct link *link)
{
    static const int options[][2] = {{ZMQ_LINGER, 0},
                                     {ZMQ_HEARTBEAT_IVL, HEARTBEAT_MILLISECONDS},
                                     {ZMQ_HEARTBEAT_TIMEOUT, SILENCE_MILLISECONDS}};
    link->context = zmq_ctx_new();
    CHECK(link->context != NULL);
    link->socket = zmq_socket(link->context, ZMQ_ROUTER);
    link->monitor = zmq_socket(link->context, ZMQ_PAIR);
    for (size_t i = 0; i < COUNT_OF(options); i++)
        CHECK(zmq_setsockopt(link->socket, options[i][0], &options[i][1], sizeof(int)) == 0);
    CHECK(zmq_socket_monitor(link->socket, MONITOR_ENDPOINT, ZMQ_EVENT_DISCONNECTED) == 0);
    CHECK(zmq_connect(link->monitor, MONITOR_ENDPOINT) == 0);
}

struct link *link_create(const struct settings *settings, struct error *err)
{
    struct link *link = NEW(struct link);
    link->settings = settings;
    link->rank_count = settings->tensor_parallel;
    for (size_t i = 0; i < MAX_OPEN_STEPS; i++) zmq_msg_init(&link->answers[i].rows);
    zmq_msg_init(&link->sent_plan);
    open_sockets(link);
    char *endpoint = string_format("ipc://%s/router", settings->link_dir);
    const bool bound =
        zmq_bind(link->socket, endpoint) == 0 ||
        error_set(err, ERROR_INVALID, "--link-dir: cannot listen at %s: %s", endpoint, zmq_strerror(errno));
    free(endpoint);
    if (bound) return link;
    link_destroy(link);
    return NULL;
}

void link_destroy(struct link *link)
{
    if (!link) return;
    zmq_socket_monitor(link->socket, NULL, 0);
    zmq_close(link->monitor);
    zmq_close(link->socket);
    zmq_ctx_term(link->context);
    for (uint32_t i = 0; i < link->rank_count; i++) buffer_free(&link->ranks[i].identity);
    free(link->weights_folder);
    buffer_free(&link->arithmetic);
    arena_free(&link->hello_arena);
    arena_free(&link->reply_arena);
    free(link->plan_room);
    zmq_msg_close(&link->sent_plan);
    for (size_t i = 0; i < MAX_OPEN_STEPS; i++) {
        zmq_msg_close(&link->answers[i].rows);
        arena_free(&link->answers[i].arena);
    }
    free(link);
}

void link_wait(struct link *link, int descriptor, int milliseconds)
{
    zmq_pollitem_t items[] = {{.socket = link->socket, .events = ZMQ_POLLIN},
                              {.socket = link->monitor, .events = ZMQ_POLLIN},
                              {.fd = descriptor, .events = ZMQ_POLLIN}};
    zmq_poll(items, COUNT_OF(items), milliseconds);
}

static void free_frame(void *frame, void *hint)
{
    (void)hint;
    free(frame);
}

static void send_to_ranks(struct link *link, zmq_msg_t *frame)
{
    for (struct rank *rank = link->ranks; rank < link->ranks + link->rank_count; rank++) {
        zmq_msg_t shared;
        zmq_msg_init(&shared);
        zmq_msg_copy(&shared, frame);
        zmq_send(link->socket, rank->identity.data, rank->identity.size, ZMQ_SNDMORE);
        zmq_msg_send(&shared, link->socket, 0);
        zmq_msg_close(&shared);
    }
    sched_yield(); /* ZeroMQ's thread does the writing, and may have been woken on this core. */
}

static void await_answers(struct answers *answers, uint64_t step)
{
    zmq_msg_close(&answers->rows);
    arena_clear(&answers->arena);
    *answers = (struct answers){.step = step, .arena = answers->arena};
    zmq_msg_init(&answers->rows);
}

void link_send(struct link *link, const Lockstep__Worker__V1__Plan *plan)
{
    const size_t size = lockstep__worker__v1__plan__get_packed_size(plan);
    RESERVE(link->plan_room, link->plan_room_bytes, size);
    lockstep__worker__v1__plan__pack(plan, link->plan_room);
    zmq_msg_t packed;
    CHECK(zmq_msg_init_data(&packed, link->plan_room, size, free_frame, NULL) == 0);
    send_to_ranks(link, &packed);
    zmq_msg_move(&link->sent_plan, &packed);
    link->plan_room_bytes = 0;
    link->plan_room = memory_reserve(NULL, &link->plan_room_bytes, 2 * size, 1);
    await_answers(&link->answers[plan->step % MAX_OPEN_STEPS], plan->step);
}

static void send_order(struct link *link, struct span identity, Lockstep__Worker__V1__Order__Kind kind,
                       const char *folder)
{
    Lockstep__Worker__V1__Order order = LOCKSTEP__WORKER__V1__ORDER__INIT;
    order.kind = kind;
    order.folder = message_bytes(span_of(folder ? folder : ""));
    order.staging = link->staged.number;
    uint8_t *packed = NEW_ARRAY(uint8_t, protobuf_c_message_get_packed_size(&order.base));
    zmq_send(link->socket, identity.data, identity.size, ZMQ_SNDMORE);
    zmq_send(link->socket, "", 0, ZMQ_SNDMORE);
    zmq_send(link->socket, packed, protobuf_c_message_pack(&order.base, packed), 0);
    free(packed);
}

static void order_group(struct link *link, Lockstep__Worker__V1__Order__Kind kind, const char *folder)
{
    for (uint32_t i = 0; i < link->rank_count; i++)
        send_order(link, buffer_span(&link->ranks[i].identity), kind, folder);
}

void link_stage(struct link *link, const char *folder)
{
    link->staged = (struct staged){.number = link->staged.number + 1, .awaited_count = link->rank_count};
    order_group(link, LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_STAGE, folder);
}

void link_discard(struct link *link)
{
    link->staged.awaited_count = 0;
    order_group(link, LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_DISCARD, NULL);
}

void link_switch(struct link *link, const char *folder)
{
    free(link->weights_folder);
    link->weights_folder = string_format("%s", folder);
    order_group(link, LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_SWITCH, NULL);
}

static bool check_hello(const struct link *link, const Lockstep__Worker__V1__Hello *hello, struct error *err)
{
    if (!span_is(message_span(hello->version), lockstep_version()))
        return error_set(err, ERROR_INTERNAL, "a worker has version %.*s, and the router %s",
                         SPAN_EXCERPT(message_span(hello->version)), lockstep_version());
    if (hello->ranks != link->rank_count)
        return error_set(err, ERROR_INVALID, "--tensor-parallel: %u for a worker, and %u for the router",
                         hello->ranks, link->rank_count);
    if (link->settings->weights_dir && !hello->takes_new_weights)
        return error_set(err, ERROR_INVALID, "--weights-dir: the router has it, so the workers need it too");
    const struct span arithmetic = message_span(hello->arithmetic);
    if (hello->group == link->group && link->greeted_count > 0 &&
        !span_equal(arithmetic, buffer_span(&link->arithmetic)))
        return error_set(err, ERROR_INVALID,
                         "the ranks' devices compute differently (%s, %.*s); give them GPUs of one kind",
                         link->arithmetic.data, SPAN_EXCERPT(arithmetic));
    return true;
}

static void forget_group(struct link *link, uint64_t next_group)
{
    for (uint32_t i = 0; i < link->rank_count; i++) buffer_truncate(&link->ranks[i].identity, 0);
    link->group = next_group;
    link->greeted_count = 0;
    buffer_truncate(&link->arithmetic, 0);
    link->weights = (struct weights_sum){0};
    link->staged.awaited_count = 0;
    for (size_t i = 0; i < MAX_OPEN_STEPS; i++) link->answers[i].step = 0;
    link->announce_ready = false;
}

/* Keeps a message of rank 0 by taking the arena that it lives in, in exchange for another. */
static void keep_reply(struct link *link, struct arena *kept)
{
    const struct arena other = *kept;
    *kept = link->reply_arena;
    link->reply_arena = other;
}

static enum link_event_kind take_hello(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                       struct received *received)
{
    const bool replaces = link->greeted_count == link->rank_count && reply->hello->group != link->group;
    if (reply->hello->group != link->group) forget_group(link, reply->hello->group);
    struct rank *rank = &link->ranks[reply->rank];
    if (rank->identity.size > 0) return LINK_QUIET;
    buffer_append(&rank->identity, received->frames[FRAME_IDENTITY]);
    rank->descriptor = zmq_msg_get(&received->parts[FRAME_REPLY], ZMQ_SRCFD);
    if (link->greeted_count == 0) buffer_append(&link->arithmetic, message_span(reply->hello->arithmetic));
    link->weights.low += reply->hello->weights_hash_low;
    link->weights.high += reply->hello->weights_hash_high;
    if (reply->rank == 0) {
        link->hello = reply->hello;
        keep_reply(link, &link->hello_arena);
    }
    link->announce_ready = ++link->greeted_count == link->rank_count;
    return replaces ? LINK_GROUP_LOST : LINK_QUIET;
}

static enum link_event_kind take_result(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                        struct received *received)
{
    struct rank *rank = &link->ranks[reply->rank];
    struct answers *answers = &link->answers[reply->result->step % MAX_OPEN_STEPS];
    const bool stale = !span_equal(received->frames[FRAME_IDENTITY], buffer_span(&rank->identity)) ||
                       reply->result->step != answers->step;
    if (stale || answers->answered[reply->rank]) return LINK_QUIET;
    answers->answered[reply->rank] = true;
    answers->mismatch |= answers->answered_count > 0 && reply->result->token_hash != answers->token_hash;
    answers->token_hash = reply->result->token_hash;
    if (reply->rank == 0) {
        answers->result = reply->result;
        keep_reply(link, &answers->arena);
        zmq_msg_move(&answers->rows, &received->parts[FRAME_ROWS]);
    }
    if (++answers->answered_count < link->rank_count) return LINK_QUIET;
    link->completed = answers;
    return answers->mismatch ? LINK_MISMATCH : LINK_RESULT;
}

static enum link_event_kind take_staged(struct link *link, const Lockstep__Worker__V1__Staged *reply,
                                        struct error *err)
{
    struct staged *staged = &link->staged;
    if (reply->staging != staged->number || staged->awaited_count == 0) return LINK_QUIET;
    if (reply->error_kind != ERROR_NONE) {
        /* To the caller, "unsupported" means that the call itself is off. */
        const enum error_kind kind = MIN(reply->error_kind, (uint32_t)ERROR_INTERNAL);
        error_set(err, kind == ERROR_UNSUPPORTED ? ERROR_INVALID : kind, "%.*s", (int)reply->error.len,
                  message_span(reply->error).data);
    } else if (staged->awaited_count < link->rank_count && reply->files_stamp != staged->files_stamp) {
        error_set(err, ERROR_UNAVAILABLE, "its files changed while the ranks read them");
    } else {
        staged->files_stamp = reply->files_stamp;
        staged->weights.low += reply->weights_hash_low;
        staged->weights.high += reply->weights_hash_high;
        return --staged->awaited_count == 0 ? LINK_STAGED : LINK_QUIET;
    }
    staged->awaited_count = 0;
    return LINK_NOT_STAGED;
}

static enum link_event_kind take_reply(struct link *link, struct received *received, struct error *err)
{
    const Lockstep__Worker__V1__Reply *reply = message_unpack(
        &lockstep__worker__v1__reply__descriptor, received->frames[FRAME_REPLY], &link->reply_arena, err);
    if (!reply) return LINK_BROKEN;
    const bool is_hello = reply->kind_case == LOCKSTEP__WORKER__V1__REPLY__KIND_HELLO;
    if (is_hello && !check_hello(link, reply->hello, err)) return LINK_BROKEN;
    if (reply->rank >= link->rank_count || reply->kind_case == LOCKSTEP__WORKER__V1__REPLY__KIND__NOT_SET) {
        error_set(err, ERROR_INTERNAL, "a message from rank %u makes no sense", reply->rank);
        return LINK_BROKEN;
    }
    switch (reply->kind_case) {
    case LOCKSTEP__WORKER__V1__REPLY__KIND_HELLO: return take_hello(link, reply, received);
    case LOCKSTEP__WORKER__V1__REPLY__KIND_STAGED: return take_staged(link, reply->staged, err);
    case LOCKSTEP__WORKER__V1__REPLY__KIND_QUESTION:
        send_order(link, received->frames[FRAME_IDENTITY], LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_START,
                   link->weights_folder);
        return LINK_QUIET;
    default: return take_result(link, reply, received);
    }
}

/* Returns false if no message waits. */
static bool receive_one(struct link *link, struct link_event *event)
{
    struct received received = {0};
    zmq_msg_t *parts = received.parts;
    size_t count = 0;
    for (size_t i = 0; i < FRAME_COUNT; i++) zmq_msg_init(&parts[i]);
    for (bool more = true;
         more && count < FRAME_COUNT && zmq_msg_recv(&parts[count], link->socket, ZMQ_DONTWAIT) >= 0;
         count++) {
        received.frames[count] = (struct span){zmq_msg_data(&parts[count]), zmq_msg_size(&parts[count])};
        more = zmq_msg_more(&parts[count]);
    }
    if (count > 0) event->kind = take_reply(link, &received, &event->error);
    arena_clear(&link->reply_arena);
    for (size_t i = 0; i < FRAME_COUNT; i++) zmq_msg_close(&parts[i]);
    return count > 0;
}

/* Whether a rank of the present group has died or fallen silent. */
static bool lost_a_rank(struct link *link)
{
    bool lost = false;
    /* An event is two frames: its kind in 16 bits with the descriptor in 32, and the endpoint. */
    for (char event[6]; zmq_recv(link->monitor, event, sizeof event, ZMQ_DONTWAIT) == sizeof event;) {
        int descriptor;
        memcpy(&descriptor, event + 2, sizeof descriptor);
        zmq_recv(link->monitor, event, 0, 0);
        for (const struct rank *rank = link->ranks; rank < link->ranks + link->rank_count; rank++)
            lost |= rank->identity.size > 0 && rank->descriptor == descriptor;
    }
    return lost;
}

/* It will never answer, though the kernel may keep its connection open, or the process from ending. */
static bool has_a_frozen_rank(struct link *link)
{
    const double now_seconds = clock_seconds();
    if (now_seconds < link->next_pulse_seconds) return false;
    link->next_pulse_seconds = now_seconds + PULSE_MILLISECONDS * 1e-3;
    for (uint32_t rank = 0; rank < link->rank_count; rank++) {
        if (link->ranks[rank].identity.size == 0 || !pulse_has_stopped(link->settings->link_dir, rank))
            continue;
        log_warning("worker %u is frozen; waiting for new workers", rank);
        return true;
    }
    return false;
}

void link_receive(struct link *link, struct link_event *event)
{
    event->kind = LINK_QUIET;
    /* First, since a new rank's connection can reuse an old one's descriptor. */
    if (lost_a_rank(link) || has_a_frozen_rank(link)) {
        pulse_dismiss(link->settings->link_dir, link->group);
        forget_group(link, 0);
        event->kind = LINK_GROUP_LOST;
    }
    while (event->kind == LINK_QUIET && !link->announce_ready)
        if (!receive_one(link, event)) return;
    if (event->kind == LINK_QUIET) {
        link->announce_ready = false;
        event->kind = LINK_GROUP_READY;
    }
    event->hello = link->hello;
    event->weights = event->kind == LINK_STAGED ? link->staged.weights : link->weights;
    if (event->kind != LINK_RESULT) return;
    event->result = link->completed->result;
    event->rows = (struct span){zmq_msg_data(&link->completed->rows), zmq_msg_size(&link->completed->rows)};
}
