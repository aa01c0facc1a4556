/* The router's end of the ZeroMQ link: gathers the ranks into a group, sends them plans, and gathers
 * their results. See step.proto. One thread. */
#pragma once

#include "common/settings.h"
#include "common/span.h"
#include "lockstep/worker/v1/step.pb-c.h"
#include "router/schedule/adapter_table.h"

struct link;

/* `settings` must outlive the link. */
struct link *link_create(const struct settings *settings, struct error *err);
void link_destroy(struct link *link);

/* Sleeps until a rank has sent something, `descriptor` is readable, or the time is up. */
void link_wait(struct link *link, int descriptor, int milliseconds);

/* See Order in step.proto. */
struct link_start {
    const char *folder;
    bool again, without_drafter;
    uint32_t context_tokens, tokenizer_eos_id, lora_memory_mib;
    const char *served_types, *configuration; /* NULL at a first start. */
};

/* Sends away any group that there is, and has the next one load, whenever its ranks come. LINK_GROUP_READY,
 * LINK_UNABLE or LINK_START_LOST follows; until the next call, further ranks are then kept waiting. What
 * `start` points to must stay valid until then. */
void link_start(struct link *link, const struct link_start *start);

/* Ends the group, with no LINK_GROUP_LOST. */
void link_send_away(struct link *link);

/* Whether some rank of every host is connected, be it only waiting. */
bool link_has_ranks(const struct link *link);

/* Whether, and why, ranks are missing. */
bool link_trouble(const struct link *link, struct error *err);

/* Whether another host has been told to end. It is let go while the server is `idle`. */
bool link_tend_leaving_hosts(struct link *link, bool idle);

/* Where the own --model of this host's workers led when they last asked, or "". */
const char *link_own_folder(const struct link *link);

/* At most MAX_OPEN_STEPS may be unanswered. A rank that has gone does not get it; a new group will then take
 * its place. */
void link_send(struct link *link, const Lockstep__Worker__V1__Plan *plan);

/* For the last plan. */
void link_send_masks(struct link *link, const Lockstep__Worker__V1__Masks *masks, struct span words);

/* Has the group read new weights, beside its steps. Unless it is lost or told to discard them, LINK_STAGED
 * or LINK_NOT_STAGED follows. */
void link_stage(struct link *link, const char *folder);
void link_discard(struct link *link);

/* Every later plan runs on the staged weights. */
void link_switch(struct link *link);

/* Has the group load an adapter, beside its steps. Unless it is lost or told to drop that place, or another
 * load is ordered, LINK_ADAPTER_REPORT follows. See Order for the last two. */
void link_load_adapter(struct link *link, uint32_t place, const char *folder, bool again, struct ids leaving);
void link_drop_adapter(struct link *link, uint32_t place);

enum link_event_kind {
    LINK_QUIET,
    LINK_GROUP_READY,    /* All ranks have said hello. */
    LINK_UNABLE,         /* One cannot, and `error` says why. */
    LINK_START_LOST,     /* One has died or frozen before all had. */
    LINK_GROUP_LOST,     /* One has afterwards. */
    LINK_DRAFTS,         /* Rank 0 has drafted for masked work. */
    LINK_RESULT,         /* Every rank has answered the oldest plan. */
    LINK_MISMATCH,       /* They have, but with different tokens. */
    LINK_STAGED,         /* Every rank holds the new weights. */
    LINK_NOT_STAGED,     /* One does not, and `error` says why. */
    LINK_ADAPTER_REPORT, /* Every rank holds the adapter, or one does not. */
    LINK_BROKEN,         /* A rank said something that no worker of this build would. */
};

/* The hashes of one host's ranks' tensors, summed; see Hello in step.proto. */
struct weights_sum {
    uint64_t low, high;
};

/* Its pointers are valid until the next call. */
struct link_event {
    enum link_event_kind kind;
    const Lockstep__Worker__V1__Hello *hello; /* Rank 0's. */
    struct weights_sum weights;               /* With LINK_GROUP_READY and LINK_STAGED. */
    uint64_t rounded_values;                  /* With LINK_STAGED. */
    const struct adapter_report *adapter;
    const Lockstep__Worker__V1__Drafts *drafts;
    const Lockstep__Worker__V1__Result *result;
    struct span rows; /* Not aligned. */
    struct error error;
    bool blames_flag; /* With LINK_UNABLE: the error is about a flag, and not a file of the model. */
};

/* Never waits. */
void link_receive(struct link *link, struct link_event *event);
