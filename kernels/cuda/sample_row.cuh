/* What the sampler's kernels share: a row, its scratch memory, and folds in a fixed order. */
#pragma once

#include "kernels/cuda/kernel.cuh"

#include "kernels/math/logits.h"

/* A block works on one slice of a row. Each thread has two runs of four ids, as noise comes in fours. */
constexpr uint32_t SLICE_THREADS = 256, RUN_IDS = 4, THREAD_IDS = 2 * RUN_IDS;
constexpr uint32_t SLICE_IDS = SLICE_THREADS * THREAD_IDS;
constexpr uint32_t DISTANCE_BINS = 2048;

using mass = unsigned long long; /* The type that atomicAdd takes. */

/* ---- What a slice yields. Each `merged` is commutative to the bit. */

/* Stands for the top raw key if a logit is not finite. Being the greatest, it survives every merge. */
constexpr uint64_t NOT_FINITE_KEY = UINT64_MAX;

struct top_keys {
    uint64_t raw, adjusted;
};

DEVICE_INLINE top_keys merged(top_keys a, top_keys b)
{
    return {max(a.raw, b.raw), max(a.adjusted, b.adjusted)};
}

struct draw_sums {
    uint64_t winner; /* The logit_key of the best score. */
    float raw_tail, raw_moment, kept_tail, removed;
    uint64_t kept;
};

DEVICE_INLINE draw_sums merged(draw_sums a, draw_sums b)
{
    return {max(a.winner, b.winner),   a.raw_tail + b.raw_tail, a.raw_moment + b.raw_moment,
            a.kept_tail + b.kept_tail, a.removed + b.removed,   a.kept + b.kept};
}

DEVICE_INLINE mass merged(mass a, mass b)
{
    return a + b;
}

/* Two that only a row with a constraint needs. A fold moves words of eight bytes. */
struct top_key {
    uint64_t key;
};

struct weight_sum {
    float weight, unused;
};

DEVICE_INLINE top_key merged(top_key a, top_key b)
{
    return {max(a.key, b.key)};
}

DEVICE_INLINE weight_sum merged(weight_sum a, weight_sum b)
{
    return {a.weight + b.weight, 0.0F};
}

/* The ids of a slice that the constraint forbids: their greatest logit, and their weight against that. */
struct forbidden_ids {
    float top_logit, weight;
};

/* ---- Folds, which give every thread the same bits */

template <class Value> DEVICE_INLINE Value warp_fold(Value value)
{
#pragma unroll
    for (int distance = WARP_LANES / 2; distance > 0; distance /= 2) {
        constexpr size_t WORD_BYTES = 8;
        unsigned long long words[sizeof(Value) / WORD_BYTES];
        static_assert(sizeof words == sizeof value);
        memcpy(words, &value, sizeof words);
#pragma unroll
        for (auto &word : words) word = __shfl_xor_sync(ALL_LANES, word, distance);
        Value other;
        memcpy(&other, words, sizeof words);
        value = merged(value, other);
    }
    return value;
}

/* Also a barrier. */
template <class Value> DEVICE_INLINE Value block_fold(Value value)
{
    Value(&of_warps)[WARP_LANES] = static_shared<Value[WARP_LANES]>();
    value = warp_fold(value);
    if (this_lane() == 0) of_warps[this_warp()] = value;
    __syncthreads();
    value = of_warps[0];
    for (uint32_t warp = 1; warp < blockDim.x / WARP_LANES; warp++) value = merged(value, of_warps[warp]);
    __syncthreads();
    return value;
}

/* Every warp folds all of the slices for itself, which saves a barrier. */
template <class Value> DEVICE_INLINE Value fold_slices(const Value *of_slices, uint32_t slice_count)
{
    Value value = {};
    for (uint32_t slice = this_lane(); slice < slice_count; slice += WARP_LANES)
        value = merged(value, of_slices[slice]);
    return warp_fold(value);
}

/* ---- A row */

/* Ids by their logit's distance from the top one. */
struct distance_histograms {
    mass filter_masses[DISTANCE_BINS];
    uint32_t filter_counts[DISTANCE_BINS], list_counts[DISTANCE_BINS];
};

struct row_selection {
    distance_histograms histograms;
    uint64_t last_kept, last_listed;   /* Keys. */
    uint64_t listed[MAX_TOP_LOGPROBS]; /* The top list's keys, in any order. */
    uint32_t listed_count;
};

struct sample_job {
    sample_args args;
    uint32_t slice_count;
    row_selection *selections; /* [rows] */
    top_keys *tops;            /* [rows, slice_count] */
    draw_sums *sums;           /* [rows, slice_count] */
    forbidden_ids *forbidden;  /* [rows, slice_count]; written only for rows that report on a constraint. */
    float *adjusted;           /* [rows, vocabulary]; written only for rows that have adjustments. */
};

/* The row that blockIdx.x names. */
struct row_view {
    sample_row settings;
    uint32_t vocabulary;
    const float *raw, *adjusted; /* The same if nothing is adjusted. */
    row_selection *selection;
    top_keys *tops;
    draw_sums *sums;
    report_row *report;
};

DEVICE_INLINE uint32_t removed_id_count(const sample_row &row)
{
    return sampling_forbids_ending(&row.sampling, row.position, row.prompt_tokens) ? row.ending_ids.count : 0;
}

DEVICE_INLINE bool has_adjustments(const sample_row &row)
{
    return row.bias_ids.count > 0 || sampling_has_penalties(&row.sampling) || removed_id_count(row) > 0 ||
           row.allowed_mask.count > 0 || row.bad_words.count > 0 || row.constraint.count > 0;
}

DEVICE_INLINE bool reports_allowed_mass(const sample_row &row)
{
    return row.constraint.count > 0 && row.mode != REPORT_TOKEN_ONLY;
}

DEVICE_INLINE forbidden_ids *forbidden_of_row(const sample_job &job)
{
    return job.forbidden + size_t{blockIdx.x} * job.slice_count;
}

DEVICE_INLINE row_view view_row(const sample_job &job)
{
    const sample_args &args = job.args;
    const size_t index = blockIdx.x;
    const sample_row settings = args.rows[index];
    const float *raw = args.logits + index * args.logits_stride;
    return {settings,
            args.vocabulary,
            raw,
            has_adjustments(settings) ? job.adjusted + index * args.vocabulary : raw,
            job.selections + index,
            job.tops + index * job.slice_count,
            job.sums + index * job.slice_count,
            reinterpret_cast<report_row *>(args.reports + settings.report_first)};
}

DEVICE_INLINE uint32_t *history_of(const sample_job &job, const sample_row &row)
{
    return job.args.tables.tokens + size_t{row.slot} * job.args.tables.token_stride;
}

DEVICE_INLINE bool is_valid(top_keys tops)
{
    return tops.raw != NOT_FINITE_KEY && key_logit(tops.adjusted) > -INFINITY;
}

DEVICE_INLINE bool shows_processed(const sample_row &row)
{
    return row.mode == REPORT_PROCESSED_LOGPROBS || row.mode == REPORT_PROCESSED_LOGITS;
}

/* ---- The slice that blockIdx.y names */

DEVICE_INLINE uint32_t first_slice_id()
{
    return blockIdx.y * SLICE_IDS;
}

DEVICE_INLINE uint32_t thread_id_at(uint32_t i)
{
    return first_slice_id() + (i / RUN_IDS * SLICE_THREADS + threadIdx.x) * RUN_IDS + i % RUN_IDS;
}

struct thread_logits {
    float at[THREAD_IDS]; /* Minus infinity past the vocabulary. */
};

DEVICE_INLINE thread_logits load_logits(const float *logits, uint32_t vocabulary)
{
    thread_logits own;
#pragma unroll
    for (uint32_t i = 0; i < THREAD_IDS; i++)
        own.at[i] = thread_id_at(i) < vocabulary ? logits[thread_id_at(i)] : -INFINITY;
    return own;
}

/* Calls visit(i, id) for each of this thread's ids within the vocabulary. */
template <class Visit> DEVICE_INLINE void each_id(uint32_t vocabulary, Visit visit)
{
#pragma unroll
    for (uint32_t i = 0; i < THREAD_IDS; i++)
        if (thread_id_at(i) < vocabulary) visit(i, thread_id_at(i));
}
