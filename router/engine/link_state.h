/* The link's state, which its files share. Each take_ function is for one kind of Reply. */
#pragma once

#include <zmq.h>

#include "common/bounds.h"
#include "common/buffer.h"
#include "router/engine/link.h"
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

/* Likewise of the last LOAD_ADAPTER order. */
struct adapter_load {
    uint64_t number;
    uint32_t awaited_count;
    struct adapter_report report;
};

struct link {
    const struct settings *settings;
    struct link_socket socket;
    struct error trouble;    /* With the socket's file. */
    struct link_start start; /* Its folder is NULL while ranks are kept waiting. */
    char *own_folder;
    double next_heartbeat_seconds;
    struct staged staged;
    struct adapter_load adapter_load;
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

/* ---- link.c */

#define ORDER_KIND(name) LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_##name

Lockstep__Worker__V1__Order order_of(Lockstep__Worker__V1__Order__Kind kind, const char *folder);
void send_order(struct link *link, struct span identity, const Lockstep__Worker__V1__Order *order);

/* To every rank that has said hello. */
void order_group(struct link *link, Lockstep__Worker__V1__Order order);

/* Whether the sender is that rank of the present group, in that state. */
bool is_from(const struct rank *rank, enum rank_state state, const struct received *received);

void take_error(uint32_t number, ProtobufCBinaryData message, struct error *err);

/* Keeps a message of rank 0 by taking the arena that it lives in, in exchange for another. */
void keep_reply(struct link *link, struct arena *kept);

/* ---- link_group.c */

bool check_question(const struct link *link, const Lockstep__Worker__V1__Question *question,
                    struct error *err);
enum link_event_kind take_question(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                   struct received *received);
enum link_event_kind take_unable(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                 const struct received *received, struct error *err);
enum link_event_kind take_hello(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                const struct received *received, struct error *err);

/* Gives the group up if a rank has died or frozen. */
enum link_event_kind watch_group(struct link *link);

/* ---- link_steps.c */

enum link_event_kind take_drafts(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                 const struct received *received);
enum link_event_kind take_result(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                 struct received *received);

/* ---- link_loads.c */

enum link_event_kind take_staged(struct link *link, const Lockstep__Worker__V1__Staged *reply,
                                 struct error *err);
enum link_event_kind take_adapter_loaded(struct link *link, const Lockstep__Worker__V1__AdapterLoaded *reply);
