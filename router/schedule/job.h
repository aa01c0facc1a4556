/* A request as the scheduler holds it, and the sequences that run its branches. */
#pragma once

#include <sys/queue.h>

#include "common/numbers.h"
#include "router/draft/policy.h"
#include "router/request/reply.h"
#include "router/schedule/cursor.h"
#include "router/schedule/mask_share.h"
#include "router/schedule/prefix.h"

/* One branch, from its first admission to its end. While it is preempted it holds no slot or block. */
struct sequence {
    TAILQ_ENTRY(sequence) link;        /* In the scheduler's `running`, or its job's `preempted`. */
    TAILQ_ENTRY(sequence) tenant_link; /* In its tenant's `running`. */
    struct job *job;
    uint32_t number;       /* Of its branch. */
    bool draws;            /* Its last position draws a token. Otherwise all its tokens are known. */
    struct id_list tokens; /* The prompt, then the output or the item. */
    struct proposer *proposer;
    struct acceptance acceptance;
    struct cursor *cursor; /* NULL without a grammar. */
    struct acceptance forced_acceptance;
    bool has_passing_key;  /* See `passing_key`. */
    uint32_t reached;      /* The most positions that it had computed when it was preempted. */
    uint64_t yielded_step; /* When it gave way to another tenant, until it runs again; or 0. */
    /* Steps of new work that it is owed before it may go as its tenant's last: for having waited, and one for
     * each that it has had to do again, or that could be all that it ever does. */
    uint32_t owed_steps;
    bool keeps_to_line; /* It has passed the head of the line and lost its work for that, so it does not
                           again. */

    /* While it runs: */
    uint64_t admitted_round;
    uint64_t passed_head; /* The number of the head that it was admitted past, or 0. */
    bool is_short;        /* It had at most SHORT_ROWS to run. */
    uint32_t slot;
    uint32_t state; /* BLOCK_NONE for a model without recurrent layers. */
    struct prefix prefix;
    uint32_t sent_tokens, sent_blocks; /* What the workers know of it. */
    uint32_t open_rows, open_draws;    /* What open steps run and draw, drafts aside. */
    uint32_t hit_end,
        prompt_end;          /* In blocks, or 0: the windows or snapshots that it watches. See sharing.c. */
    uint64_t planned_step;   /* The last step that it had work in. */
    uint32_t follower_rows;  /* The least that a job which waits for its blocks has left to run. */
    uint64_t followed_round; /* The round of admission that this holds for. */
    bool counts_cached;      /* It is the job's first try at the prompt, which usage describes. */
    bool may_leave_stem;     /* It is not known to have passed the window of its job's stem. */

    struct block_key passing_key; /* Of the snapshot that it gives up when it takes the next. */
};

TAILQ_HEAD(sequence_list, sequence);

/* A prompt of so many rows starts at once beside other callers' floods. docs/callers.md lists it. */
enum { SHORT_ROWS = 128 };

/* The jobs that came as one request: a single one, or the prompts of a batch. */
struct party {
    uint32_t job_count, running_count;
    struct mask_share masks;
};

/* What a job waits for at the gate. */
enum hold { HOLD_NONE, HOLD_PAUSE, HOLD_ADAPTER, HOLD_WEIGHTS };

struct job {
    TAILQ_ENTRY(job) link, tenant_link, changed_link, stem_link;
    int64_t priority; /* The request's, kept beside the links that are searched by it. */
    const struct request *request;
    struct reply *reply;
    void *owner; /* For whoever added it. */

    /* The gate's: */
    enum hold hold;                 /* It waits there by `link`. */
    double asked_seconds;           /* When it arrived, or when the pause that held it ended. */
    struct adapter *adapter;        /* The version that it runs on, or NULL. */
    struct fingerprint fingerprint; /* Once it is scheduled. */

    struct guess_sources guess_sources;
    struct cursor
        *first_cursor; /* Until the first sequence takes it: past the tokens that it resumes after. */
    struct block_key salt;
    struct prompt_keys prompt_keys;
    uint64_t following_round; /* The last round of admission in which it waited for another's blocks. */
    uint32_t awaited_blocks;  /* The snapshot that it waited for in that round, or 0. */
    uint32_t found_blocks;    /* See count_found_blocks. */
    bool *partings; /* NULL, or for each count of the prompt's blocks: whether another prompt parts there. */
    double arrived_seconds;
    struct tenant *tenant; /* While it is scheduled, as are the next two. */
    struct party *party;
    uint64_t number;         /* In order of arrival. */
    uint32_t sequence_count; /* One for each branch, or one that only runs the prompt. */
    uint32_t started_count, running_count;
    struct sequence_list preempted;
    /* All of the prompt but its last token, kept while branches wait to start from it. Each branch runs
     * that token itself, since its row is the branch's own. */
    struct prefix stem;
    uint32_t stem_state;  /* Its snapshot, with a reference; or BLOCK_NONE. */
    uint32_t stem_makers; /* The running sequences that may leave one. */

    bool scheduled, changed;
    bool paused;
    double paused_at_seconds;
    uint32_t strikes; /* Steps of its own that ended a group of workers, since it last had a row. */

    /* Why it failed; ERROR_NONE if it has not. Last, since steps read all but its message. */
    struct error error;
};

TAILQ_HEAD(job_list, job);

/* Both pointers must outlive the result. It takes time in proportion to the prompt and to any resumed tokens,
 * so any thread may call it. `look_up` turns on drafts from the prompt and the output. */
struct job *job_create(const struct request *request, const struct served_model *model, bool look_up);

/* Sets its cached prefixes apart from those of the base and of other adapters. It hashes nothing. At most
 * once, before it is scheduled. */
void job_set_adapter_key(struct job *job, const struct block_key *key);

/* It must not be in a scheduler. */
void job_destroy(struct job *job);

static inline bool job_ended(const struct job *job)
{
    return job->error.kind != ERROR_NONE || reply_ended(job->reply);
}

static inline uint32_t job_stem_length(const struct job *job)
{
    return job->request->prompt.count - 1;
}

static inline bool job_has_waiting_branches(const struct job *job)
{
    return job->started_count < job->sequence_count || !TAILQ_EMPTY(&job->preempted);
}

static inline bool job_lacks_stem(const struct job *job)
{
    return job_has_waiting_branches(job) && job->stem.computed != job_stem_length(job);
}

/* The next branch's sequence, which the caller owns. */
struct sequence *job_start_sequence(struct job *job);
void sequence_destroy(struct sequence *sequence);

/* Grows its lists now, so that a step of decoding need not while the workers wait. */
void sequence_reserve_step(struct sequence *sequence);

static inline struct ids sequence_history(const struct sequence *sequence)
{
    return (struct ids){sequence->tokens.ids, (uint32_t)sequence->tokens.count};
}

/* Its tokens after the prompt and before position `end`. */
static inline struct ids sequence_output(const struct sequence *sequence, uint32_t end)
{
    const uint32_t prompt_tokens = sequence->job->request->prompt.count;
    return (struct ids){sequence->tokens.ids + prompt_tokens, end - prompt_tokens};
}

static inline struct keyed_tokens sequence_keyed_tokens(const struct sequence *sequence)
{
    return (struct keyed_tokens){sequence->tokens.ids, sequence->job->prompt_keys};
}

/* The next ones take the open steps as done, though the tokens that those draw are not known yet. */

static inline uint32_t sequence_run_start(const struct sequence *sequence)
{
    return sequence->prefix.computed + sequence->open_rows;
}

/* The row of a known last token would describe nothing. */
static inline uint32_t sequence_rows_end(const struct sequence *sequence)
{
    return (uint32_t)sequence->tokens.count + sequence->open_draws - !sequence->draws;
}

/* One past the last position that it can run now. */
static inline uint32_t sequence_run_end(const struct sequence *sequence)
{
    /* Even a lone known token takes a step, so that all end one way. */
    return MAX(sequence_rows_end(sequence), 1);
}

static inline uint32_t sequence_rows_left(const struct sequence *sequence)
{
    return sequence_run_end(sequence) - sequence_run_start(sequence);
}

/* It needs only its next token. */
static inline bool sequence_decodes(const struct sequence *sequence)
{
    return sequence->draws && sequence_rows_left(sequence) == 1;
}

/* False if it is paused, or if the open steps run all that it has or draw the last token that it may. */
bool sequence_can_run(const struct sequence *sequence);

/* The positions from `first` to `end` whose rows have yet to be reported. */
struct row_range {
    uint32_t first, end;
};

struct row_range sequence_wanted_rows(const struct sequence *sequence);

/* Whether the row at `position` has a mask, if it is reported. */
static inline bool row_is_masked(const struct sequence *sequence, uint32_t position)
{
    return sequence->cursor && position >= job_stem_length(sequence->job);
}

/* The size of the report for the row at `position`. */
static inline uint32_t row_words(const struct sequence *sequence, uint32_t position)
{
    const struct request *request = sequence->job->request;
    struct report_shape shape = request->logprobs.shape;
    if (position + 1 < request->logprobs.numbers_from) return REPORT_HEADER_WORDS + shape.routed;
    shape.selected = request_selected_ids(request, sequence->number, position + 1).count;
    return report_words(shape);
}
