#include "router/engine/link.h"

#include <sched.h>
#include <zmq.h>

#include "common/bounds.h"
#include "common/buffer.h"
#include "common/check.h"
#include "common/clock.h"
#include "common/heartbeat.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/message.h"
#include "common/numbers.h"
#include "common/version.h"
#include "router/engine/link_socket.h"

enum rank_state { RANK_ABSENT, RANK_WAITING, RANK_LOADING, RANK_GREETED };

struct rank {
    enum rank_state state;
    struct buffer identity;
    int descriptor; /* Of its connection, by which the monitor knows it. */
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
    uint64_t files_stamp, rounded_values;
    struct weights_sum weights;
};

struct link {
    const struct settings *settings;
    struct link_socket socket;
    struct error trouble;    /* With the socket's file. */
    struct link_start start; /* Its folder is NULL while ranks are kept waiting. */
    char *own_folder;
    double next_heartbeat_seconds;
    struct staged staged;
    uint32_t rank_count;
    struct rank ranks[MAX_RANKS];

    uint64_t group;
    uint32_t greeted_count;
    struct weights_sum weights;
    struct buffer arithmetic; /* Of the first rank to say hello. */
    Lockstep__Worker__V1__Hello *hello;

    struct arena hello_arena;

    Lockstep__Worker__V1__Drafts *drafts;
    struct arena drafts_arena;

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

struct link *link_create(const struct settings *settings, struct error *err)
{
    struct link *link = NEW(struct link);
    link->settings = settings;
    link->rank_count = settings->tensor_parallel;
    for (size_t i = 0; i < MAX_OPEN_STEPS; i++) zmq_msg_init(&link->answers[i].rows);
    zmq_msg_init(&link->sent_plan);
    if (link_socket_open(&link->socket, settings->link_dir, err)) return link;
    link_destroy(link);
    return NULL;
}

void link_destroy(struct link *link)
{
    if (!link) return;
    link_socket_close(&link->socket);
    for (uint32_t i = 0; i < link->rank_count; i++) buffer_free(&link->ranks[i].identity);
    free(link->own_folder);
    buffer_free(&link->arithmetic);
    arena_free(&link->hello_arena);
    arena_free(&link->drafts_arena);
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
    link_socket_wait(&link->socket, descriptor, milliseconds);
}

static void free_frame(void *frame, void *hint)
{
    (void)hint;
    free(frame);
}

static void send_to_ranks(struct link *link, zmq_msg_t *frames, size_t count)
{
    for (struct rank *rank = link->ranks; rank < link->ranks + link->rank_count; rank++) {
        zmq_send(link->socket.handle, rank->identity.data, rank->identity.size, ZMQ_SNDMORE);
        for (size_t i = 0; i < count; i++) {
            zmq_msg_t shared;
            zmq_msg_init(&shared);
            zmq_msg_copy(&shared, &frames[i]);
            zmq_msg_send(&shared, link->socket.handle, i + 1 < count ? ZMQ_SNDMORE : 0);
            zmq_msg_close(&shared);
        }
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
    send_to_ranks(link, &packed, 1);
    zmq_msg_move(&link->sent_plan, &packed);
    link->plan_room_bytes = 0;
    link->plan_room = memory_reserve(NULL, &link->plan_room_bytes, 2 * size, 1);
    await_answers(&link->answers[plan->step % MAX_OPEN_STEPS], plan->step);
}

void link_send_masks(struct link *link, const Lockstep__Worker__V1__Masks *masks, struct span words)
{
    const size_t sizes[] = {0, lockstep__worker__v1__masks__get_packed_size(masks), words.size};
    zmq_msg_t frames[COUNT_OF(sizes)];
    for (size_t i = 0; i < COUNT_OF(frames); i++) CHECK(zmq_msg_init_size(&frames[i], sizes[i]) == 0);
    lockstep__worker__v1__masks__pack(masks, zmq_msg_data(&frames[1]));
    if (words.size > 0) memcpy(zmq_msg_data(&frames[2]), words.data, words.size);
    send_to_ranks(link, frames, COUNT_OF(frames));
    for (size_t i = 0; i < COUNT_OF(frames); i++) zmq_msg_close(&frames[i]);
}

/* ---- Orders */

static void send_order(struct link *link, struct span identity, const Lockstep__Worker__V1__Order *order)
{
    uint8_t *packed = NEW_ARRAY(uint8_t, protobuf_c_message_get_packed_size(&order->base));
    zmq_send(link->socket.handle, identity.data, identity.size, ZMQ_SNDMORE);
    zmq_send(link->socket.handle, "", 0, ZMQ_SNDMORE);
    zmq_send(link->socket.handle, packed, protobuf_c_message_pack(&order->base, packed), 0);
    free(packed);
}

static Lockstep__Worker__V1__Order order_of(Lockstep__Worker__V1__Order__Kind kind, const char *folder)
{
    Lockstep__Worker__V1__Order order = LOCKSTEP__WORKER__V1__ORDER__INIT;
    order.kind = kind;
    order.folder = message_bytes(span_of(folder ? folder : ""));
    return order;
}

static void order_group(struct link *link, Lockstep__Worker__V1__Order__Kind kind, const char *folder)
{
    Lockstep__Worker__V1__Order order = order_of(kind, folder);
    order.staging = link->staged.number;
    for (const struct rank *rank = link->ranks; rank < link->ranks + link->rank_count; rank++)
        if (rank->state == RANK_GREETED) send_order(link, buffer_span(&rank->identity), &order);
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

void link_switch(struct link *link)
{
    order_group(link, LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_SWITCH, NULL);
}

/* ---- Gathering a group */

static bool is_whole(const struct link *link)
{
    return link->greeted_count == link->rank_count;
}

/* Ranks that wait have been told nothing, so they can be part of the next. */
static void forget_group(struct link *link)
{
    for (struct rank *rank = link->ranks; rank < link->ranks + link->rank_count; rank++)
        if (rank->state != RANK_WAITING) rank->state = RANK_ABSENT;
    link->start.folder = NULL;
    link->greeted_count = 0;
    buffer_truncate(&link->arithmetic, 0);
    link->weights = (struct weights_sum){0};
    link->staged.awaited_count = 0;
    for (size_t i = 0; i < MAX_OPEN_STEPS; i++) link->answers[i].step = 0;
}

static enum link_event_kind lose_group(struct link *link)
{
    const bool was_whole = is_whole(link);
    if (link->greeted_count > 0 && link_dir_restore(link->socket.folder, &link->trouble))
        heartbeat_dismiss(link->settings->link_dir, link->group);
    forget_group(link);
    return was_whole ? LINK_GROUP_LOST : LINK_START_LOST;
}

void link_send_away(struct link *link)
{
    order_group(link, LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_END, NULL);
    forget_group(link);
}

static void start_waiting_ranks(struct link *link)
{
    if (!link->start.folder) return;
    Lockstep__Worker__V1__Order order =
        order_of(LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_START, link->start.folder);
    order.again = link->start.again;
    order.without_drafter = link->start.without_drafter;
    order.context_tokens = link->start.context_tokens;
    order.tokenizer_eos_id = link->start.tokenizer_eos_id;
    if (order.again) {
        order.served_types = message_bytes(span_of(link->start.served_types));
        order.configuration = message_bytes(span_of(link->start.configuration));
    }
    for (struct rank *rank = link->ranks; rank < link->ranks + link->rank_count; rank++) {
        if (rank->state != RANK_WAITING) continue;
        send_order(link, buffer_span(&rank->identity), &order);
        rank->state = RANK_LOADING;
    }
}

void link_start(struct link *link, const struct link_start *start)
{
    link_send_away(link);
    link->start = *start;
    start_waiting_ranks(link);
}

bool link_has_ranks(const struct link *link)
{
    for (uint32_t i = 0; i < link->rank_count; i++)
        if (link->ranks[i].state != RANK_ABSENT) return true;
    return false;
}

bool link_trouble(const struct link *link, struct error *err)
{
    *err = link->trouble;
    return err->kind != ERROR_NONE;
}

const char *link_own_folder(const struct link *link)
{
    return link->own_folder ? link->own_folder : "";
}

static bool check_question(const struct link *link, const Lockstep__Worker__V1__Question *question,
                           struct error *err)
{
    if (!span_is(message_span(question->version), lockstep_version()))
        return error_set(err, ERROR_INTERNAL, "a worker has version %.*s, and the router %s",
                         SPAN_EXCERPT(message_span(question->version)), lockstep_version());
    if (question->ranks != link->rank_count)
        return error_set(err, ERROR_INVALID, "--tensor-parallel: %u for a worker, and %u for the router",
                         question->ranks, link->rank_count);
    return !link->settings->weights_dir || question->takes_new_weights ||
           error_set(err, ERROR_INVALID, "--weights-dir: the router has it, so the workers need it too");
}

static enum link_event_kind take_question(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                          struct received *received)
{
    struct rank *rank = &link->ranks[reply->rank];
    const enum link_event_kind kind = rank->state >= RANK_LOADING ? lose_group(link) : LINK_QUIET;
    rank->state = RANK_WAITING;
    buffer_truncate(&rank->identity, 0);
    buffer_append(&rank->identity, received->frames[FRAME_IDENTITY]);
    rank->descriptor = zmq_msg_get(&received->parts[FRAME_REPLY], ZMQ_SRCFD);
    const struct span folder = message_span(reply->question->folder);
    free(link->own_folder);
    link->own_folder = string_format("%.*s", (int)folder.size, folder.data);
    start_waiting_ranks(link);
    return kind;
}

/* Whether the sender is that rank of the present group, in that state. */
static bool is_from(const struct rank *rank, enum rank_state state, const struct received *received)
{
    return rank->state == state && span_equal(received->frames[FRAME_IDENTITY], buffer_span(&rank->identity));
}

static void send_sender_away(struct link *link, const struct received *received)
{
    const Lockstep__Worker__V1__Order end = order_of(LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_END, NULL);
    send_order(link, received->frames[FRAME_IDENTITY], &end);
}

static void take_error(uint32_t number, ProtobufCBinaryData message, struct error *err)
{
    /* To the caller of LoadWeights, "unsupported" means that the call itself is off. */
    const enum error_kind kind = MIN(MAX(number, (uint32_t)ERROR_INVALID), (uint32_t)ERROR_INTERNAL);
    error_set(err, kind == ERROR_UNSUPPORTED ? ERROR_INVALID : kind, "%.*s", (int)message.len,
              message_span(message).data);
}

static enum link_event_kind take_unable(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                        const struct received *received, struct error *err)
{
    send_sender_away(link, received);
    if (!is_from(&link->ranks[reply->rank], RANK_LOADING, received)) return LINK_QUIET;
    take_error(reply->unable->error_kind, reply->unable->error, err);
    link_send_away(link);
    return LINK_UNABLE;
}

/* Keeps a message of rank 0 by taking the arena that it lives in, in exchange for another. */
static void keep_reply(struct link *link, struct arena *kept)
{
    const struct arena other = *kept;
    *kept = link->reply_arena;
    link->reply_arena = other;
}

static enum link_event_kind take_hello(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                       const struct received *received, struct error *err)
{
    struct rank *rank = &link->ranks[reply->rank];
    if (!is_from(rank, RANK_LOADING, received)) {
        send_sender_away(link, received);
        return LINK_QUIET;
    }
    const struct span arithmetic = message_span(reply->hello->arithmetic);
    if (link->greeted_count == 0) buffer_append(&link->arithmetic, arithmetic);
    if (!span_equal(arithmetic, buffer_span(&link->arithmetic))) {
        error_set(err, ERROR_INVALID,
                  "the ranks' devices compute differently (%s, %.*s); give them GPUs of one kind",
                  link->arithmetic.data, SPAN_EXCERPT(arithmetic));
        return LINK_BROKEN;
    }
    rank->state = RANK_GREETED;
    link->group = reply->hello->group;
    link->weights.low += reply->hello->weights_hash_low;
    link->weights.high += reply->hello->weights_hash_high;
    if (reply->rank == 0) {
        link->hello = reply->hello;
        keep_reply(link, &link->hello_arena);
    }
    if (++link->greeted_count < link->rank_count) return LINK_QUIET;
    link->start.folder = NULL;
    return LINK_GROUP_READY;
}

/* ---- Answers */

static enum link_event_kind take_drafts(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                        const struct received *received)
{
    if (!is_from(&link->ranks[0], RANK_GREETED, received)) return LINK_QUIET;
    link->drafts = reply->drafts;
    keep_reply(link, &link->drafts_arena);
    return LINK_DRAFTS;
}

static enum link_event_kind take_result(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                        struct received *received)
{
    struct answers *answers = &link->answers[reply->result->step % MAX_OPEN_STEPS];
    const bool stale =
        !is_from(&link->ranks[reply->rank], RANK_GREETED, received) || reply->result->step != answers->step;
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
        take_error(reply->error_kind, reply->error, err);
    } else if (staged->awaited_count < link->rank_count && reply->files_stamp != staged->files_stamp) {
        error_set(err, ERROR_UNAVAILABLE, "its files changed while the ranks read them");
    } else {
        staged->files_stamp = reply->files_stamp;
        staged->rounded_values += reply->rounded_values;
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
    const bool is_question = reply->kind_case == LOCKSTEP__WORKER__V1__REPLY__KIND_QUESTION;
    if (is_question && !check_question(link, reply->question, err)) return LINK_BROKEN;
    if (reply->rank >= link->rank_count || reply->kind_case == LOCKSTEP__WORKER__V1__REPLY__KIND__NOT_SET) {
        error_set(err, ERROR_INTERNAL, "a message from rank %u makes no sense", reply->rank);
        return LINK_BROKEN;
    }
    switch (reply->kind_case) {
    case LOCKSTEP__WORKER__V1__REPLY__KIND_QUESTION: return take_question(link, reply, received);
    case LOCKSTEP__WORKER__V1__REPLY__KIND_UNABLE: return take_unable(link, reply, received, err);
    case LOCKSTEP__WORKER__V1__REPLY__KIND_HELLO: return take_hello(link, reply, received, err);
    case LOCKSTEP__WORKER__V1__REPLY__KIND_STAGED: return take_staged(link, reply->staged, err);
    case LOCKSTEP__WORKER__V1__REPLY__KIND_DRAFTS: return take_drafts(link, reply, received);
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
         more && count < FRAME_COUNT && zmq_msg_recv(&parts[count], link->socket.handle, ZMQ_DONTWAIT) >= 0;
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
    for (int descriptor; (descriptor = link_socket_next_loss(&link->socket)) >= 0;) {
        for (struct rank *rank = link->ranks; rank < link->ranks + link->rank_count; rank++) {
            if (rank->state == RANK_ABSENT || rank->descriptor != descriptor) continue;
            lost |= rank->state != RANK_WAITING;
            rank->state = RANK_ABSENT;
        }
    }
    return lost;
}

/* It will never answer, though the kernel may keep its connection open, or the process from ending. */
static bool has_a_frozen_rank(struct link *link)
{
    for (uint32_t rank = 0; rank < link->rank_count; rank++) {
        if (link->ranks[rank].state != RANK_GREETED || !heartbeat_has_stopped(link->settings->link_dir, rank))
            continue;
        log_warning("worker %u is frozen; waiting for new workers", rank);
        return true;
    }
    return false;
}

/* Returns whether a rank is frozen. */
static bool look_at_folder(struct link *link)
{
    const double now_seconds = clock_seconds();
    if (now_seconds < link->next_heartbeat_seconds) return false;
    link->next_heartbeat_seconds = now_seconds + HEARTBEAT_MILLISECONDS * 1e-3;
    link->trouble.kind = ERROR_NONE;
    if (!is_whole(link)) link_socket_mend(&link->socket, link_has_ranks(link), &link->trouble);
    return has_a_frozen_rank(link);
}

void link_receive(struct link *link, struct link_event *event)
{
    /* First, since a new rank's connection can reuse an old one's descriptor. */
    event->kind = lost_a_rank(link) || look_at_folder(link) ? lose_group(link) : LINK_QUIET;
    while (event->kind == LINK_QUIET)
        if (!receive_one(link, event)) return;
    event->hello = link->hello;
    event->drafts = link->drafts;
    event->weights = event->kind == LINK_STAGED ? link->staged.weights : link->weights;
    event->rounded_values = link->staged.rounded_values;
    if (event->kind != LINK_RESULT) return;
    event->result = link->completed->result;
    event->rows = (struct span){zmq_msg_data(&link->completed->rows), zmq_msg_size(&link->completed->rows)};
}
