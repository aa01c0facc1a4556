/* The scheduler's state, which its files share. */
#pragma once

#include "common/work_row.h"
#include "router/schedule/mask_table.h"
#include "router/schedule/pace.h"
#include "router/schedule/scheduler.h"
#include "router/schedule/tenants.h"

/* With this many strikes a job runs alone, so that a further one can only be its own. */
enum { STRIKES_TO_SUSPECT = 2, STRIKES_TO_FAIL = 3 };

/* It may be what ends the workers. */
static inline bool is_suspect(const struct job *job)
{
    return job->strikes >= STRIKES_TO_SUSPECT && !job->paused;
}

/* One sequence's part in a step. */
struct planned {
    struct sequence *sequence; /* NULL once it has stopped running; its rows are then dropped. */
    uint32_t first, count, reported;
    bool draws;
    uint32_t reported_words, draft_row_words;
    uint32_t draft_tokens, usual_draft_tokens;
    bool guessed;         /* The draft is the router's, not the worker's. */
    struct guess *guess;  /* Valid while the step is open. Masked work gets the worker's draft here too. */
    uint32_t masked_rows; /* The last of those reported. If it has any, its draft's rows are masked too. */
    /* 0, or the position of the first token that cannot be taken, since its row lacks its mask. The job fails
     * there, unless that mask was only put off: the sequence is then preempted, and runs the row again. */
    uint32_t barred_token;
    bool put_off;
    uint32_t first_snapshot, snapshot_count; /* Among its step's. */
};

/* One that a step writes. The step holds a reference to its state, which is BLOCK_NONE if it was taken back.
 */
struct snapshot {
    uint32_t slot, positions, state;
};

enum mask_state { MASKS_NONE_OWED, MASKS_AWAIT_DRAFTS, MASKS_OWED };

struct step {
    struct planned *planned; /* [slots] */
    uint32_t planned_count;
    struct snapshot *snapshots;
    size_t snapshot_count, snapshot_capacity;
    enum mask_state masks;
    bool awaited; /* The next step is not planned before this one's result. */
    bool paced;   /* Its prompts were held back for its streams' sake. */
};

/* What a step still has room for. */
struct step_budget {
    uint32_t rows, report_words, masks;
};

/* The workers' masks, and the latest message about them. */
struct masking {
    struct mask_table *table;
    struct mask_grants grants;
    struct id_list places, written, words;
    Lockstep__Worker__V1__Masks message;
};

/* The tenant that is first in line for pages. */
struct head {
    struct tenant *tenant; /* Or NULL. */
    uint64_t number;       /* Counts the heads, from 1. */
    uint64_t step;         /* Since when. */
};

/* A sequence's place in the order of a step's rows. */
struct turn {
    struct sequence *sequence;
    double time;
    uint32_t order;
    bool is_short; /* It is short, and its tenant has no other prompt that waits. */
};

struct scheduler {
    struct capacity capacity;
    bool prefix_cache, forced_drafts;
    enum plan_ahead plan_ahead;
    struct block_pool *pool;
    struct block_pool *states; /* NULL for a model without recurrent layers. */
    struct journal *journal;
    struct id_list free_slots;
    struct draft_policy drafts;
    struct pace pace;
    struct masking masking;

    struct job_list jobs;         /* In order of arrival. */
    struct job_list changed;      /* By changed_link. */
    struct job_list stems;        /* Those that hold one, by stem_link and in order of arrival. */
    struct sequence_list running; /* In order of admission. */
    uint64_t added_jobs;
    bool may_have_suspect;

    struct tenants tenants;
    struct head head;
    uint32_t kept_pages; /* Cached ones that a tenant who runs on many leaves to the others, in this round. */
    uint64_t yields;     /* How often a sequence has been preempted for another tenant. */
    double row_times[ROW_KINDS]; /* Where a tenant's account starts. */
    bool streams_compete;        /* The last step lacked room for some. */

    struct step steps[MAX_OPEN_STEPS]; /* The open ones, oldest first, and then empty ones. */
    uint32_t open_steps;
    uint64_t step;      /* The number of the next. */
    uint64_t round;     /* Of admission. One that leads to no step counts too. */
    double now_seconds; /* Of that round. */

    /* The latest result: */
    struct buffer rows; /* A copy, which is aligned and which unsettled replies point into. */
    bool unsettled;

    /* The latest plan: */
    struct draft_choice *choices; /* [slots] */
    struct work_row *work;        /* [slots] */
    struct turn *turns;           /* [2 * slots] */
    uint64_t listing;             /* Counts their lists. */
    const struct job *only;       /* A suspect that has the step to itself, or NULL. */
    struct id_list ids;
    struct arena arena; /* What few plans have: copies, snapshots, new sequences and selected ids. */
    Lockstep__Worker__V1__Plan plan;
};

/* The step that is being planned. */
static inline struct step *next_step(struct scheduler *scheduler)
{
    return &scheduler->steps[scheduler->open_steps];
}

/* Whether several callers have jobs. */
static inline bool is_shared(const struct scheduler *scheduler)
{
    return scheduler->tenants.busy_count > 1;
}

static inline uint32_t running_count(const struct scheduler *scheduler)
{
    return scheduler->capacity.slots - (uint32_t)scheduler->free_slots.count;
}

/* ---- scheduler.c */

void mark_changed(struct scheduler *scheduler, struct job *job);

/* Every job ends here: finished, cancelled or failed. Frees all that it holds. */
void end_job(struct scheduler *scheduler, struct job *job);

void close_oldest_step(struct scheduler *scheduler);

/* ---- line.c */

/* Starts waiting sequences while slots and blocks allow. */
void admit_sequences(struct scheduler *scheduler, double now_seconds);

/* ---- shares.c. Those that return a bool say whether they have freed something. */

/* Brings its place in the line up to date with the pages that it holds or counts on. */
void weigh_pages(const struct scheduler *scheduler, struct tenant *tenant);

void note_admission(const struct scheduler *scheduler, struct sequence *sequence);

/* Who must give the tenant a slot, or NULL. A tenant `is_new` in the round after it has got a job. */
struct tenant *find_slot_giver(const struct scheduler *scheduler, const struct tenant *tenant, bool is_new);
bool give_way(struct scheduler *scheduler, struct tenant *giver);

/* How many more pages would have to be spare, or its tenant's, for the sequence to start. 0 or less if none.
 */
int64_t missing_pages(const struct scheduler *scheduler, const struct sequence *sequence);

bool claim_pages(struct scheduler *scheduler, struct sequence *sequence);
bool claim_state(struct scheduler *scheduler, const struct tenant *tenant);

/* Preempts the heaviest tenants until the running sequences' known tokens fit. Once a step is being filled,
 * that choice is gone, since those with work must stay. Sets `kept_pages`. */
void keep_promises(struct scheduler *scheduler);

/* ---- turns.c */

struct turns {
    struct turn *first, *end;
};

/* The sequences that want such rows, perhaps twice. It is valid until the next call. */
struct turns list_turns(struct scheduler *scheduler, enum row_kind kind);
void charge_rows(struct scheduler *scheduler, struct tenant *tenant, enum row_kind kind, uint32_t rows);

/* ---- admission.c */

enum lack { LACKS_NOTHING, LACKS_JOB, LACKS_SLOT, LACKS_PAGES, LACKS_STATE };

/* The one that the job would start. It must have waiting branches. */
struct sequence *next_sequence(struct job *job);
enum lack try_admit(struct scheduler *scheduler, struct job *job);

/* One that has just been admitted may have copies in the plan, whose targets must not change hands. */
static inline bool may_be_displaced(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return sequence->admitted_round != scheduler->round;
}

/* What a running sequence counts on: the blocks for its known tokens and one more, so that admitting a
 * newcomer does not lead straight to preempting it. It does not count on getting back the window that it has,
 * which others may share. */
int64_t promised_pages(const struct scheduler *scheduler, const struct sequence *sequence);
/* Those and the ones that it holds, as if it shared none. */
int64_t most_pages_of(const struct scheduler *scheduler, const struct sequence *sequence);

/* The pages that nobody holds or counts on. */
int64_t spare_pages(const struct scheduler *scheduler);
/* The most that can be left when the running sequences have blocks for their known tokens. */
int64_t pages_after_known_tokens(const struct scheduler *scheduler);
int64_t pages_to_start(const struct scheduler *scheduler, const struct sequence *sequence);

/* Preempts one sequence that has been paused since `seconds`. */
bool preempt_paused(struct scheduler *scheduler, double seconds);

/* Drops the stem of one job: any, or only one that has been paused since `seconds`. */
bool drop_stem(struct scheduler *scheduler, bool any, double seconds);

/* Gives the sequence blocks for `positions`, preempting later ones with no work in this plan if it must. */
bool secure_blocks(struct scheduler *scheduler, struct sequence *sequence, uint32_t positions);

/* How far a chunk of its prompt may reach. Sliding pages for more than a block at a time are not counted on,
 * so a chunk takes only those that are to spare. */
uint32_t chunk_limit(const struct scheduler *scheduler, const struct sequence *sequence);

/* Keeps the stem for the job's waiting branches, if it lacks one and this sequence has it. With recurrent
 * layers that takes a snapshot of the stem, and `state` is BLOCK_NONE if there is none. */
void leave_stem(struct scheduler *scheduler, struct sequence *sequence, uint32_t state);
void release_stem(struct scheduler *scheduler, struct job *job);

void preempt_sequence(struct scheduler *scheduler, struct sequence *sequence);

/* Frees a running sequence's slot and blocks, and the sequence. */
void retire_sequence(struct scheduler *scheduler, struct sequence *sequence);

/* ---- sharing.c: the prefix cache. Without one, these find nothing and offer nothing. */

/* The blocks that a sequence which starts from nothing would find in use by others. They cost it nothing. */
struct block_counts count_shared_blocks(const struct scheduler *scheduler, const struct sequence *sequence);

/* How far a new job's prompt is cached, if a hit needs sliding pages or a snapshot. It need not wait for
 * another to compute a block before that. */
uint32_t count_found_blocks(const struct scheduler *scheduler, const struct job *job);

/* Whether a job that has nothing running should wait this step, because a running sequence is about to
 * compute a block of its prompt. */
bool follows_another(struct scheduler *scheduler, struct job *job);

/* Takes a running sequence on through cached blocks. */
void skip_cached(struct scheduler *scheduler, struct sequence *sequence, enum search search);

/* Offers the cache a running sequence's blocks that have become full. */
void publish_blocks(struct scheduler *scheduler, struct sequence *sequence);

/* Gives up the sliding pages that a running sequence has passed, which the cache may keep. */
void slide_window(struct scheduler *scheduler, struct sequence *sequence);

/* Makes the cache prefer what a hit needs after `new_end` blocks of the job's prompt, and no longer after
 * `*end`.
 */
void move_watch(struct scheduler *scheduler, const struct job *job, uint32_t *end, uint32_t new_end);

/* For a sequence that stops running: the windows that the cache preferred for its sake now age as others do.
 */
void stop_watching(struct scheduler *scheduler, struct sequence *sequence);

/* ---- snapshots.c */

/* Whether a further sequence can have a state, if it needs one. */
bool make_room_for_state(struct scheduler *scheduler);

/* Gives a sequence that has just been admitted its state, which stands for the positions that it has skipped.
 */
void start_state(struct scheduler *scheduler, struct sequence *sequence);

/* Asks for a snapshot after so many blocks of the job's prompt. */
void mark_parting(struct job *job, uint32_t blocks);

/* For the next step's work, once that has its drafts. */
void plan_snapshots(struct scheduler *scheduler);

/* Offers the cache those of the oldest step's work that stand for accepted positions. Returns the state of
 * the stem if it is among them, or else BLOCK_NONE. */
uint32_t keep_snapshots(struct scheduler *scheduler, const struct planned *work);

void release_snapshots(struct scheduler *scheduler, struct step *step);

/* ---- commit.c */

/* Does what scheduler_commit has put off: the changed jobs' chunks, blocks' keys and room for tokens. */
void settle_result(struct scheduler *scheduler);

/* ---- drafts.c */

/* Drafts for all the next step's work so far, each of which decodes. */
void add_drafts(struct scheduler *scheduler, bool prompt_waits, struct step_budget *budget);

/* Whether the next step would have drafts, judged by the tokens that are known now. */
bool drafts_would_pay(struct scheduler *scheduler);

/* ---- masks.c */

/* For workers that hold none. */
void reset_masks(struct scheduler *scheduler);
void free_masks(struct scheduler *scheduler);

/* Whether it needs a mask to go on, and its request is in debt. */
bool next_row_is_turned_away(struct scheduler *scheduler, const struct sequence *sequence);

/* One that sits a step out is no waiting prompt, for whose sake streams would give up rows and drafts. */
static inline bool may_have_work(struct scheduler *scheduler, const struct sequence *sequence)
{
    return sequence_can_run(sequence) && !(sequence->cursor && next_row_is_turned_away(scheduler, sequence));
}

static inline bool wants_work(struct scheduler *scheduler, const struct sequence *sequence)
{
    return sequence->planned_step != scheduler->step &&
           (!scheduler->only || sequence->job == scheduler->only) && may_have_work(scheduler, sequence);
}

/* How many of the budget's masks the sequence may have. */
uint32_t affordable_masks(struct scheduler *scheduler, const struct sequence *sequence,
                          const struct step_budget *budget);
void take_masks(const struct scheduler *scheduler, const struct sequence *sequence, uint32_t rows,
                struct step_budget *budget);

/* Of a step that has just been planned. */
enum mask_state first_mask_state(const struct step *step);

/* ---- ahead.c */

/* Whether the step is so short for its sequences that the router's time after it counts. */
bool gap_matters(const struct scheduler *scheduler, const struct step *step);

/* Whether to plan behind the open step. Such a step has no drafts, which need the token before them. */
bool plans_ahead(struct scheduler *scheduler);

/* ---- plan_message.c */

/* Of all their pages. Both are of one kind. */
void add_block_copy(struct scheduler *scheduler, uint32_t from, uint32_t to);
void add_state_copy(struct scheduler *scheduler, uint32_t from, uint32_t to);

/* Fills the plan's work from the next step. */
void describe_work(struct scheduler *scheduler);
