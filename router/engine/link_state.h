/* The link's state, which its files share. Each take_ function is for one kind of Reply. */
#pragma once

#include <zmq.h>

#include "common/bounds.h"
#include "common/buffer.h"
#include "common/hosts.h"
#include "router/engine/link.h"
#include "router/engine/link_socket.h"

enum rank_state { RANK_ABSENT, RANK_WAITING, RANK_LOADING, RANK_GREETED };

struct rank {
    enum rank_state state;
    struct buffer identity;
    int descriptor; /* Of its connection, by which the monitor knows it. */

    /* Across hosts: */
    Lockstep__Worker__V1__Question *question; /* Its last, in `arena`. */
    struct arena arena;
    double until_seconds; /* By its last Beat. */
    bool leaving;
};

struct hosts {
    char **folders; /* Where those of common/hosts.h led at the start, by number. Each may be NULL. */
    uint32_t folder_count;
    struct error refusal;  /* The last. */
    double logged_seconds; /* When that was. */
    bool may_leave;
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
    uint64_t rounded_values;
    struct host_staged {
        bool heard;
        uint64_t files_stamp;
        struct weights_sum weights;
    } hosts[MAX_RANKS];
};

/* Likewise of the last LOAD_ADAPTER order. */
struct adapter_load {
    uint64_t number;
    uint32_t awaited_count, first_host; /* The one that has answered first. */
    struct adapter_report report;
};

struct link {
    const struct settings *settings;
    struct link_socket socket;
    struct error trouble;    /* With the socket's file. */
    struct link_start start; /* Its folder is NULL while ranks are kept waiting. */
    char *own_folder;
    double next_heartbeat_seconds;
    struct hosts hosts;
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

Lockstep__Worker__V1__Order order_of(Lockstep__Worker__V1__Order__Kind kind);
/* The order borrows it. */
void order_folder(const struct link *link, Lockstep__Worker__V1__Order *order, const char *folder);
void send_order(struct link *link, struct span identity, const Lockstep__Worker__V1__Order *order);
void send_end(struct link *link, struct span identity);

/* To every rank that has said hello. */
void order_group(struct link *link, Lockstep__Worker__V1__Order order);

/* Whether the sender is that rank of the present group, in that state. */
bool is_from(const struct rank *rank, enum rank_state state, const struct received *received);

/* Names the host, if the rank is not of this one. */
void take_error(const struct link *link, uint32_t rank, uint32_t number, ProtobufCBinaryData message,
                struct error *err);

/* Keeps a message by taking the arena that it lives in, in exchange for another. */
void keep_reply(struct link *link, struct arena *kept);

/* ---- link_group.c */

bool check_question(const struct link *link, const Lockstep__Worker__V1__Question *question,
                    struct error *err);
enum link_event_kind take_question(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                   struct received *received);
enum link_event_kind take_unable(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                 const struct received *received, struct link_event *event);
enum link_event_kind take_hello(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                const struct received *received, struct error *err);

/* Gives the group up if a rank has died or frozen. */
enum link_event_kind watch_group(struct link *link);

/* Likewise if one's Beats have stopped. Call it when all messages have been read. */
enum link_event_kind watch_beats(struct link *link);

/* ---- link_hosts.c */

static inline bool is_across_hosts(const struct link *link)
{
    return link->settings->hosts > 1;
}

bool hosts_open(struct link *link, struct error *err);
void hosts_close(struct link *link);

/* Has the order name its folder in the terms of other hosts too. */
void hosts_translate_folder(const struct link *link, Lockstep__Worker__V1__Order *order, const char *folder);

/* Keeps the cause for link_trouble, and logs it unless it has just done so. */
void hosts_note_refusal(struct link *link, const struct error *cause);

/* Whether to heed a message. If it is another host's and makes no sense, or its sender cannot join, that is
 * told so and nothing else is disturbed. `reply` is NULL if it could not be unpacked. */
bool hosts_screen(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                  const struct received *received);
void hosts_admit(struct link *link, struct rank *rank, Lockstep__Worker__V1__Question *question);

/* Whether all ranks wait, and have the same flags. Refuses those that have not. */
bool hosts_can_start(struct link *link);
void hosts_send_start(struct link *link, uint32_t rank, Lockstep__Worker__V1__Order order);

void take_beat(struct link *link, const Lockstep__Worker__V1__Reply *reply, const struct received *received);

/* ---- link_steps.c */

enum link_event_kind take_drafts(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                 const struct received *received);
enum link_event_kind take_result(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                 struct received *received);

/* ---- link_loads.c */

enum link_event_kind take_staged(struct link *link, uint32_t rank, const Lockstep__Worker__V1__Staged *reply,
                                 struct error *err);
enum link_event_kind take_adapter_loaded(struct link *link, uint32_t rank,
                                         const Lockstep__Worker__V1__AdapterLoaded *reply);
