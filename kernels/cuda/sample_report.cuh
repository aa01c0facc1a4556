/* The sampler's last two kernels: each slice's sums and best draw, and then the report. */
#pragma once

#include "kernels/cuda/sample_select.cuh"
#include "kernels/math/noise.h"

static_assert(RUN_IDS == PHILOX_WORDS);

/* A ranking, and which of its ids the filters keep. */
struct distribution {
    ranking order;
    uint64_t last_kept;
    float least_scaled;
};

DEVICE_INLINE distribution distribution_of(const row_view &row, top_keys tops, bool processed)
{
    const ranking order = ranking_of(row, tops, processed);
    if (!processed) return {order, 0, -INFINITY};
    return {order, row.selection->last_kept, min_p_scaled(row.settings.sampling.min_p)};
}

struct weighed_id {
    float scaled;
    bool kept;
};

DEVICE_INLINE weighed_id weigh(const distribution &from, float logit, uint32_t id)
{
    const float scaled = logit_scaled(logit, from.order.top_logit, from.order.temperature);
    return {scaled,
            logit > -INFINITY && logit_key(logit, id) >= from.last_kept && scaled >= from.least_scaled};
}

/* ---- Sums, and the draw */

DEVICE_INLINE void sum_raw(draw_sums &sums, const thread_logits &raw, uint32_t vocabulary, uint64_t top_key)
{
    each_id(vocabulary, [&](uint32_t i, uint32_t id) {
        const float scaled = raw.at[i] - key_logit(top_key), weight = math_exp(scaled);
        if (id == key_id(top_key) || weight == 0.0F) return;
        sums.raw_tail += weight;
        sums.raw_moment = fmaf(weight, scaled, sums.raw_moment);
    });
}

/* Chooses with conditions, since an index would put the words in local memory. */
DEVICE_INLINE float uniform_of(noise_source source, uint32_t id)
{
    const philox_block block = noise_words(source, id / PHILOX_WORDS);
    const uint32_t first = block.words[0], second = block.words[1], third = block.words[2],
                   fourth = block.words[3];
    return noise_uniform(id & 2 ? (id & 1 ? fourth : third) : (id & 1 ? second : first));
}

/* Only an id that may beat the top token's score costs a logarithm. */
DEVICE_INLINE void sum_and_draw(draw_sums &sums, const thread_logits &adjusted, const distribution &processed,
                                const sample_row &row, uint32_t top_id)
{
    const noise_source source = {row.seed_low, row.seed_high, row.choice, row.position + 1};
    const float bound_factor = draw_bound_factor(draw_score(0.0F, uniform_of(source, top_id)));

    philox_block noise = {};
    each_id(processed.order.vocabulary, [&](uint32_t i, uint32_t id) {
        if (i % RUN_IDS == 0) noise = noise_words(source, id / RUN_IDS);
        const weighed_id own = weigh(processed, adjusted.at[i], id);
        const float weight = math_exp(own.scaled), uniform = noise_uniform(noise.words[i % RUN_IDS]);
        sums.kept += own.kept;
        sums.kept_tail += own.kept && id != top_id ? weight : 0.0F;
        sums.removed += own.kept ? 0.0F : weight;
        if (own.kept && uniform <= weight * bound_factor)
            sums.winner = max(sums.winner, logit_key(draw_score(own.scaled, uniform), id));
    });
}

DEVICE_INLINE void gather_listed(const row_view &row)
{
    const thread_logits shown =
        load_logits(shows_processed(row.settings) ? row.adjusted : row.raw, row.vocabulary);
    row_selection &selection = *row.selection;
    const uint64_t last_listed = selection.last_listed;
    each_id(row.vocabulary, [&](uint32_t i, uint32_t id) {
        const uint64_t key = logit_key(shown.at[i], id);
        if (key >= last_listed) selection.listed[atomicAdd(&selection.listed_count, 1)] = key;
    });
}

/* The bounds are the survey's, for the same reason. */
static __global__ void __launch_bounds__(SLICE_THREADS, 2) sample_draw_kernel(sample_job job)
{
    take_turn();
    const row_view row = view_row(job);
    if (row.settings.slot == SLOT_NONE) return;
    const thread_logits raw = load_logits(row.raw, row.vocabulary);
    const thread_logits adjusted = load_logits(row.adjusted, row.vocabulary);
    const top_keys tops = fold_slices(row.tops, job.slice_count);
    if (!is_valid(tops)) return;

    draw_sums sums = {};
    if (row.settings.mode != REPORT_TOKEN_ONLY) sum_raw(sums, raw, row.vocabulary, tops.raw);
    sum_and_draw(sums, adjusted, distribution_of(row, tops, true), row.settings, key_id(tops.adjusted));
    if (row.settings.shape.top > 0) gather_listed(row);
    sums = block_fold(sums);
    if (threadIdx.x == 0) row.sums[blockIdx.y] = sums;
}

/* ---- The report */

/* One kind of reported number. */
struct measure {
    distribution from;
    float log_total;
    bool as_logit;
};

DEVICE_INLINE measure measure_of(const row_view &row, top_keys tops, const draw_sums &sums, bool processed,
                                 bool as_logit)
{
    return {distribution_of(row, tops, processed), math_log1p(processed ? sums.kept_tail : sums.raw_tail),
            as_logit};
}

DEVICE_INLINE float value_of(const measure &kind, uint32_t id)
{
    const ranking &order = kind.from.order;
    if (id >= order.vocabulary) return -INFINITY;
    const float logit = order.logits[id];
    const weighed_id own = weigh(kind.from, logit, id);
    if (!own.kept) return -INFINITY;
    return kind.as_logit ? positive_zero(logit / order.temperature)
                         : scaled_logprob(own.scaled, kind.log_total);
}

DEVICE_INLINE void add_to_rank(const row_view &row, uint32_t token)
{
    const thread_logits raw = load_logits(row.raw, row.vocabulary);
    const uint64_t token_key = logit_key(row.raw[token], token);
    uint32_t ahead = 0; /* The token counts itself, which makes the first rank 1. */
    each_id(row.vocabulary, [&](uint32_t i, uint32_t id) { ahead += logit_key(raw.at[i], id) >= token_key; });
    ahead = __reduce_add_sync(ALL_LANES, ahead);
    if (this_lane() == 0 && ahead > 0) atomicAdd(&row.report->rank, ahead);
}

/* A warp finds a listed key's place by counting the greater ones. */
DEVICE_INLINE void report_top_list(const row_view &row, const measure &shown)
{
    constexpr uint32_t WARPS = SLICE_THREADS / WARP_LANES;
    const report_shape shape = row.settings.shape;
    const uint64_t *keys = row.selection->listed;
    for (uint32_t i = blockIdx.y * WARPS + this_warp(); i < shape.top; i += gridDim.y * WARPS) {
        const uint64_t key = keys[i];
        uint32_t place = 0;
        for (uint32_t other = this_lane(); other < shape.top; other += WARP_LANES) place += keys[other] > key;
        place = __reduce_add_sync(ALL_LANES, place);
        if (this_lane() != 0) continue;
        report_top_ids(row.report)[place] = key_id(key);
        report_top_values(row.report, shape)[place] = value_of(shown, key_id(key));
    }
}

DEVICE_INLINE void report_arrays(const sample_job &job, const row_view &row, const measure &shown)
{
    const report_shape shape = row.settings.shape;
    const uint32_t first = blockIdx.y * SLICE_THREADS + threadIdx.x, step = gridDim.y * SLICE_THREADS;
    report_top_list(row, shown);
    for (uint32_t i = first; i < shape.selected; i += step)
        report_selected_values(row.report, shape)[i] =
            value_of(shown, job.args.lists[row.settings.selected_first + i]);
    for (uint32_t id = first; id < shape.whole; id += step)
        report_whole_values(row.report, shape)[id] = value_of(shown, id);
}

/* A whole warp brings the slices' forbidden weights to one unit, and adds them up. */
DEVICE_INLINE float fold_allowed_log_mass(const sample_job &job, const row_view &row, top_keys tops,
                                          const draw_sums &sums)
{
    const forbidden_ids *slices = forbidden_of_row(job);
    const float temperature = row.settings.sampling.temperature;
    top_key top = {tops.adjusted};
    for (uint32_t slice = this_lane(); slice < job.slice_count; slice += WARP_LANES)
        top = merged(top, top_key{logit_key(slices[slice].top_logit, 0)});
    const float top_logit = key_logit(warp_fold(top).key);
    weight_sum sum = {};
    for (uint32_t slice = this_lane(); slice < job.slice_count; slice += WARP_LANES)
        sum.weight +=
            slices[slice].weight * math_exp(logit_scaled(slices[slice].top_logit, top_logit, temperature));
    return allowed_log_mass(1.0F + (sums.kept_tail + sums.removed), warp_fold(sum).weight,
                            logit_scaled(top_logit, key_logit(tops.adjusted), temperature));
}

DEVICE_INLINE bool leads_row()
{
    return blockIdx.y == 0 && threadIdx.x == 0;
}

DEVICE_INLINE void report_numbers(const sample_job &job, const row_view &row, top_keys tops,
                                  const draw_sums &sums, uint32_t token)
{
    const bool as_logit =
        row.settings.mode == REPORT_RAW_LOGITS || row.settings.mode == REPORT_PROCESSED_LOGITS;
    const measure shown = measure_of(row, tops, sums, shows_processed(row.settings), as_logit);
    add_to_rank(row, token);
    report_arrays(job, row, shown);
    if (blockIdx.y > 0 || this_warp() > 0) return;
    const float allowed =
        reports_allowed_mass(row.settings) ? fold_allowed_log_mass(job, row, tops, sums) : 0.0F;
    if (!leads_row()) return;
    report_row &report = *row.report;
    report.raw = value_of(measure_of(row, tops, sums, false, false), token);
    report.processed = value_of(measure_of(row, tops, sums, true, false), token);
    report.value = value_of(shown, token);
    report.entropy = tail_entropy(sums.raw_tail, sums.raw_moment);
    report.kept = static_cast<uint32_t>(sums.kept);
    report.kept_log_mass = tail_kept_log_mass(sums.kept_tail, sums.removed);
    report.allowed_log_mass = allowed;
}

/* The report of a row that is not valid stays as the first kernel left it: all zeros. The bounds are the
 * survey's, for the same reason. */
static __global__ void __launch_bounds__(SLICE_THREADS, 2) sample_report_kernel(sample_job job)
{
    take_turn();
    const row_view row = view_row(job);
    const bool token_only = row.settings.mode == REPORT_TOKEN_ONLY;
    if (row.settings.slot == SLOT_NONE || (token_only && blockIdx.y > 0)) return;
    const top_keys tops = fold_slices(row.tops, job.slice_count);
    uint32_t *next_token = history_of(job, row.settings) + row.settings.position + 1;

    if (is_valid(tops)) {
        const draw_sums sums = fold_slices(row.sums, job.slice_count);
        const uint32_t token = row.settings.task == SAMPLE_KNOWN ? *next_token : key_id(sums.winner);
        if (token >= row.vocabulary) return;
        if (!token_only) report_numbers(job, row, tops, sums, token);
        if (leads_row()) {
            row.report->token = token;
            row.report->valid = 1;
        }
    }
    if (leads_row() && row.settings.task == SAMPLE_GUESS) *next_token = row.report->token;
}
