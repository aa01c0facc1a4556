/* The callers that the scheduler knows, what each holds, and in which order they wait for slots. No call here
 * takes longer than the logarithm of their number, but for those that say so. */
#pragma once

#include "router/callers/id_tree.h"
#include "router/schedule/job.h"

/* Prompts and streams have rows of their own in a step, so each kind is shared by itself. */
enum row_kind { PROMPT_ROWS, STREAM_ROWS, ROW_KINDS };

/* Virtual time, as in start-time fair queueing: a row moves it on by one over the tenant's weight. */
struct row_account {
    double time;
    uint64_t wanted_step;         /* The last in which it wanted rows. */
    uint64_t served_step, served; /* The last in which it got any, and how many such there have been. */
};

/* A caller, from its first job until the cache has nothing of its own. */
struct tenant {
    uint64_t id;
    uint32_t weight;
    uint32_t running_count, waiting_jobs;
    double page_slots;            /* The same part of the slots as it lately had of the pages. */
    struct sequence_list running; /* By priority, and then in order of admission. */
    struct job_list jobs;         /* By priority, and then in order of arrival. */
    struct holder pages, states;
    struct row_account rows[ROW_KINDS];
    struct mask_share masks; /* Of its requests whose grammars may be costly, beside other tenants. */
    uint64_t listing;        /* The last list of turns that it is in. */
    uint64_t yielded_round;  /* The last round of admission in which it gave way to another. */

    /* The rest is for tenants.c. */
    struct tenants *all;
    TAILQ_ENTRY(tenant) link, news_link;
    SLIST_ENTRY(tenant) aside_link;
    struct heap_node in_line, in_running;
    struct heap *line; /* The one that it is in, or NULL. */
    double turn;       /* Its virtual time among those who have no slot. */
    double idle_seconds;
    bool waits, is_aside, has_news, has_turn;
};

TAILQ_HEAD(tenant_list, tenant);

struct tenants {
    uint32_t busy_count, idle_count; /* Those with jobs, and those with only cached prefixes. */
    uint64_t busy_weight;
    uint32_t waiting_jobs; /* See struct scheduler_load. */
    struct heap running;   /* Those with slots. */

    /* The rest is for tenants.c. */
    struct id_tree by_id;
    struct tenant_list busy, idle, with_news;
    SLIST_HEAD(, tenant) aside;
    struct heap slotless, slotted; /* Those who may have a sequence to start. */
    double turn, now_seconds;
};

/* Where tenants' blocks are. */
struct pools {
    struct block_pool *pages, *states; /* The latter may be NULL. */
};

void tenants_init(struct tenants *tenants);

/* These two visit every tenant, none of which may hold a reference. The first is for pools that are new. */
void tenants_reset_holders(struct tenants *tenants);
void tenants_free(struct tenants *tenants);

/* Forgets those who have long had no job. Their cached prefixes are then the first to go. */
void tenants_forget_idle(struct tenants *tenants, struct pools pools, double now_seconds);

/* ---- Jobs and sequences */

/* Gives the job its tenant. It passes all that tenant's jobs of a later priority. */
void tenants_add_job(struct tenants *tenants, struct job *job);
/* It must have no running sequence. The tenant stays until tenants_forget_idle. */
void tenants_remove_job(struct job *job);

void tenants_pause_job(struct job *job, bool paused);

/* These keep the running counts of the tenant and of the job. */
void tenants_start_sequence(struct sequence *sequence);
void tenants_stop_sequence(struct sequence *sequence);

/* ---- The line for slots */

/* Whether it may have a sequence to start. */
void tenant_set_waits(struct tenant *tenant, bool waits);

void tenant_set_page_slots(struct tenant *tenant, double page_slots);

/* In slots for its weight, if it had a further sequence. */
static inline double tenant_next_load(const struct tenant *tenant)
{
    return MAX(tenant->running_count + 1.0, tenant->page_slots) / tenant->weight;
}

/* What a tenant's weight earns of `whole` beside all who have jobs. It gets more if they use less. */
static inline double tenant_due(const struct tenant *tenant, uint32_t whole)
{
    return (double)whole * tenant->weight / (double)tenant->all->busy_weight;
}

/* Whose turn it is, or NULL: first those who have less than their due of so many slots, then those who have
 * none, and then the others. */
struct tenant *tenants_next_in_line(const struct tenants *tenants, uint32_t slots);

/* Takes it out of the line until tenants_recall, without the loss of its turn. */
void tenant_set_aside(struct tenant *tenant);
void tenants_recall(struct tenants *tenants);

/* One that has got a job or a reader back since it last came out of here, or NULL. */
struct tenant *tenants_next_with_news(struct tenants *tenants);

/* Of those with several slots, the one with the most for its weight. NULL if there is none. */
struct tenant *tenants_most_slots(const struct tenants *tenants);

/* For indices below `running.count`, in no order. */
static inline struct tenant *tenants_running_at(const struct tenants *tenants, size_t index)
{
    return HEAP_OWNER(tenants->running.nodes[index], struct tenant, in_running);
}
