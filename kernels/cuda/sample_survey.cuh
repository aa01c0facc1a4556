/* The sampler's first kernel: applies bias, penalties, removals and the constraint, and finds each slice's
 * top keys. */
#pragma once

#include "kernels/cuda/sample_row.cuh"

/* The bits of a mark below these count the id's times in the output. */
constexpr uint32_t MARK_REMOVED = 1U << 31, MARK_IN_PROMPT = 1U << 30;

struct slice_adjustments {
    float biases[SLICE_IDS];
    uint32_t marks[SLICE_IDS];
};

/* Calls visit(i, the place of ids[i] in this slice) for each id that has one. */
template <class Visit> DEVICE_INLINE void each_in_slice(const uint32_t *ids, uint32_t count, Visit visit)
{
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < count; i += SLICE_THREADS) {
        const uint32_t place = ids[i] - first_slice_id();
        if (place < SLICE_IDS) visit(i, place);
    }
}

DEVICE_INLINE void mark_bad_words(slice_adjustments &slice, const sample_job &job, const sample_row &row)
{
    const uint32_t *words = job.args.lists + row.bad_words.first;
    for (uint32_t at = threadIdx.x; at < row.bad_words.count; at += SLICE_THREADS) {
        const uint32_t place = (words[at] & ~BAD_WORD_END) - first_slice_id();
        if (place < SLICE_IDS &&
            sampling_forbids_word(words, at, history_of(job, row), row.position, row.prompt_tokens))
            atomicOr(&slice.marks[place], MARK_REMOVED);
    }
}

DEVICE_INLINE void gather_adjustments(slice_adjustments &slice, const sample_job &job, const sample_row &row)
{
    const uint32_t *lists = job.args.lists, *mask = lists + row.allowed_mask.first;
    for (uint32_t place = threadIdx.x; place < SLICE_IDS; place += SLICE_THREADS) {
        slice.biases[place] = 0.0F;
        slice.marks[place] =
            mask_allows(mask, row.allowed_mask.count, first_slice_id() + place) ? 0 : MARK_REMOVED;
    }
    __syncthreads();

    mark_bad_words(slice, job, row);
    each_in_slice(lists + row.bias_ids.first, row.bias_ids.count, [&](uint32_t i, uint32_t place) {
        slice.biases[place] = float_from_bits(lists[row.bias_values.first + i]);
    });
    each_in_slice(lists + row.ending_ids.first, removed_id_count(row),
                  [&](uint32_t, uint32_t place) { atomicOr(&slice.marks[place], MARK_REMOVED); });
    const uint32_t penalised_count = sampling_has_penalties(&row.sampling) ? row.position + 1 : 0;
    each_in_slice(history_of(job, row), penalised_count, [&](uint32_t position, uint32_t place) {
        if (position < row.prompt_tokens)
            atomicOr(&slice.marks[place], MARK_IN_PROMPT);
        else
            atomicAdd(&slice.marks[place], 1);
    });
    __syncthreads();
}

DEVICE_INLINE void adjust(thread_logits &logits, const sample_job &job, const row_view &row)
{
    slice_adjustments &slice = static_shared<slice_adjustments>();
    gather_adjustments(slice, job, row.settings);
    each_id(row.vocabulary, [&](uint32_t i, uint32_t id) {
        const uint32_t mark = slice.marks[id % SLICE_IDS];
        float logit = logits.at[i] + slice.biases[id % SLICE_IDS];
        if (mark != 0) logit = logit_penalised(logit, mark % MARK_IN_PROMPT, &row.settings.sampling);
        logits.at[i] = mark & MARK_REMOVED ? -INFINITY : logit;
    });
}

/* Against the slice's own top, since the row's is not known yet. */
DEVICE_INLINE forbidden_ids weigh_forbidden(const thread_logits &forbidden, const row_view &row)
{
    top_key top = {};
    each_id(row.vocabulary,
            [&](uint32_t i, uint32_t id) { top = merged(top, top_key{logit_key(forbidden.at[i], id)}); });
    const float top_logit = key_logit(block_fold(top).key);
    weight_sum sum = {};
    each_id(row.vocabulary, [&](uint32_t i, uint32_t) {
        if (forbidden.at[i] > -INFINITY)
            sum.weight +=
                math_exp(logit_scaled(forbidden.at[i], top_logit, row.settings.sampling.temperature));
    });
    return {top_logit, block_fold(sum).weight};
}

DEVICE_INLINE void constrain(thread_logits &logits, const sample_job &job, const row_view &row)
{
    const list_range mask = row.settings.constraint;
    thread_logits forbidden = logits;
    each_id(row.vocabulary, [&](uint32_t i, uint32_t id) {
        const bool allowed = mask_allows(job.args.lists + mask.first, mask.count, id);
        forbidden.at[i] = allowed ? -INFINITY : logits.at[i];
        logits.at[i] = allowed ? logits.at[i] : -INFINITY;
    });
    if (!reports_allowed_mass(row.settings)) return;
    const forbidden_ids of_slice = weigh_forbidden(forbidden, row);
    if (threadIdx.x == 0) forbidden_of_row(job)[blockIdx.y] = of_slice;
}

/* Zeroes what the later kernels add to. */
DEVICE_INLINE void clear_totals(const row_view &row)
{
    distance_histograms &histograms = row.selection->histograms;
    const uint32_t first = blockIdx.y * SLICE_THREADS + threadIdx.x;
    for (uint32_t bin = first; bin < DISTANCE_BINS; bin += gridDim.y * SLICE_THREADS) {
        histograms.filter_masses[bin] = 0;
        histograms.filter_counts[bin] = histograms.list_counts[bin] = 0;
    }
    if (first == 0) {
        row.selection->listed_count = 0;
        *row.report = {};
    }
}

/* Told of no least number of blocks, ptxas spills a few registers to fit one more. */
static __global__ void __launch_bounds__(SLICE_THREADS, 2) sample_survey_kernel(sample_job job)
{
    take_turn();
    const row_view row = view_row(job);
    if (row.settings.slot == SLOT_NONE) return;
    const thread_logits raw = load_logits(row.raw, row.vocabulary);
    thread_logits adjusted = raw;
    if (has_adjustments(row.settings)) {
        adjust(adjusted, job, row);
        if (row.settings.constraint.count > 0) constrain(adjusted, job, row);
        float *kept = job.adjusted + size_t{blockIdx.x} * row.vocabulary;
        each_id(row.vocabulary, [&](uint32_t i, uint32_t id) { kept[id] = adjusted.at[i]; });
    }
    clear_totals(row);

    top_keys tops = {};
    each_id(row.vocabulary, [&](uint32_t i, uint32_t id) {
        const uint64_t raw_key = float_is_finite(raw.at[i]) ? logit_key(raw.at[i], id) : NOT_FINITE_KEY;
        tops = merged(tops, {raw_key, logit_key(adjusted.at[i], id)});
    });
    tops = block_fold(tops);
    if (threadIdx.x == 0) row.tops[blockIdx.y] = tops;
}
