/* A step and its result as plain structs. step.proto says what the fields mean. */
#pragma once

#include <stddef.h>

#include "common/cache_shape.h"
#include "common/error.h"
#include "common/numbers.h"
#include "common/report.h"
#include "common/sampling.h"

enum { MAX_SLOTS = 4096, MAX_STATES = 4 * MAX_SLOTS };

struct word_list {
    const uint32_t *items;
    size_t count;
};

struct sequence_settings {
    uint32_t prompt_tokens, choice;
    uint64_t seed;
    struct sampling sampling;
    struct word_list bias_ids, ending_ids, allowed_mask, bad_words, selected_ids;
    const float *bias_values; /* As many as bias_ids. */
    uint32_t mode;            /* enum report_mode */
    uint32_t top;
    uint32_t numbers_from;
    uint32_t adapter;
    uint32_t state;
    bool whole_row, routed_experts;
};

struct work {
    uint32_t slot;
    const struct sequence_settings *open;   /* NULL if the slot goes on with its sequence. */
    struct word_list tokens, blocks, draft; /* `blocks` lists their pages; see work_row.page_count. */
    uint32_t first, count, reported;
    uint32_t draft_limit;
    uint32_t draft_usual;
    const struct word_list *selected_ids; /* NULL, or one for each reported row. */
    bool masked;
};

static inline uint32_t work_most_drafts(const struct work *work)
{
    return work->draft.count ? (uint32_t)work->draft.count : work->draft_limit;
}

/* How many of its reported rows, the last ones, take a mask. Its drafts' rows follow those. */
static inline uint32_t work_masked_rows(const struct work *work, uint32_t prompt_tokens)
{
    const uint32_t end = work->first + work->count;
    return work->masked && end >= prompt_tokens ? MIN(work->reported, end - prompt_tokens + 1) : 0;
}

/* Whether Drafts lists it. */
static inline bool work_sends_draft(const struct work *work)
{
    return work->masked && work->draft_limit > 0;
}

struct drafts {
    struct word_list counts, ids;
};

struct masks {
    struct word_list written, places;
    struct word_list words; /* Of the written masks, one after another. */
};

/* A step's line to the router. Only a plan with masked work uses it. */
struct mask_source {
    void *context;
    bool (*send_drafts)(void *context, const struct drafts *, struct error *);
    /* Waits until `receive` has something to read, or for so long. Returns whether it has. */
    bool (*wait)(void *context, uint32_t milliseconds);
    /* Waits for as long as it takes. The masks are valid until the step ends. */
    bool (*receive)(void *context, struct masks *, struct error *);
};

struct block_copy {
    uint32_t from, to;
};

struct snapshot {
    uint32_t slot, positions, state;
};

struct plan {
    const struct block_copy *copies;
    const struct work *work;
    size_t copy_count, work_count;
    const struct mask_source *mask_source;
    const struct block_copy *state_copies;
    const struct snapshot *snapshots;
    size_t state_copy_count, snapshot_count;
};

/* What a plan may ask for. */
struct step_limits {
    uint32_t vocabulary, context_tokens, kv_blocks, slots, batch_rows, report_words;
    uint32_t routed_words; /* Of a row that has routed experts. 0 for a dense model. */
    struct cache_shape cache;
    uint32_t mask_places;
    uint32_t labels; /* Of a classifier, whose rows describe one of these in place of a token; or 0. */
    uint32_t adapter_places;
    const bool *holds_adapter; /* For each of those, from place 1 on. It changes between steps. */
    uint32_t states;           /* 0 for a model without recurrent layers. */
};

static inline uint32_t limits_logits(const struct step_limits *limits)
{
    return limits->labels ? limits->labels : limits->vocabulary;
}

static inline uint32_t limits_mask_words(const struct step_limits *limits)
{
    return DIVIDE_UP(limits->vocabulary, MASK_WORD_IDS);
}

static inline uint32_t limits_page_count(const struct step_limits *limits)
{
    return limits->kv_blocks * cache_block_pages(limits->cache);
}

static inline struct report_shape settings_shape(const struct sequence_settings *settings,
                                                 const struct step_limits *limits)
{
    return (struct report_shape){.top = settings->top,
                                 .selected = (uint32_t)settings->selected_ids.count,
                                 .whole = settings->whole_row ? limits_logits(limits) : 0,
                                 .routed = settings->routed_experts ? limits->routed_words : 0};
}

struct outcome {
    uint32_t drafted, accepted;
};

struct step_result {
    const struct outcome *outcomes; /* One for each work. */
    struct word_list reports;       /* The rows of all outcomes, one after another. */
    uint64_t token_hash;
    /* A device that works asynchronously is waited for only once, so its drafting counts as verifying. */
    uint64_t draft_nanoseconds, verify_nanoseconds;
    uint32_t draft_passes;
};
