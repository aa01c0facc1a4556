/* Finds where top_k, top_p and the top list end, without a sort.
 *
 * Each asks for the key at which a running total, of ids or of their mass, reaches a target. All slices
 * fill a histogram, which tells the bin that holds this key. One block then gathers that bin's keys and
 * narrows them down by radix selection. Every total is an integer, so the order of atomics changes nothing.
 */
#pragma once

#include "kernels/cuda/sample_row.cuh"

constexpr uint32_t DIGIT_BITS = 9, SELECT_THREADS = 1 << DIGIT_BITS;
constexpr uint32_t MOST_GATHERED_KEYS = 4096;

enum select_goal : uint32_t { SELECT_KEPT, SELECT_LISTED, SELECT_GOAL_COUNT };

/* A row's logits, raw or adjusted. */
struct ranking {
    const float *logits;
    uint32_t vocabulary;
    float top_logit, temperature;
};

DEVICE_INLINE ranking ranking_of(const row_view &row, top_keys tops, bool processed)
{
    if (!processed) return {row.raw, row.vocabulary, key_logit(tops.raw), 1.0F};
    return {row.adjusted, row.vocabulary, key_logit(tops.adjusted), row.settings.sampling.temperature};
}

/* The leading bits of the distance as a float: 128 bins for each octave from 2^-6 to 2^10. */
DEVICE_INLINE uint32_t distance_bin(const ranking &order, float logit)
{
    const uint32_t bits = max(float_to_bits(order.top_logit - logit), float_to_bits(0x1p-6F));
    return min((bits - float_to_bits(0x1p-6F)) >> 16, DISTANCE_BINS - 1);
}

DEVICE_INLINE mass mass_of(const ranking &order, float logit)
{
    return weight_mass(math_exp(logit_scaled(logit, order.top_logit, order.temperature)));
}

/* A top_k of 1 needs no search. */
DEVICE_INLINE bool searches_top_k(const row_view &row)
{
    return row.settings.sampling.top_k > 1 && row.settings.sampling.top_k < row.vocabulary;
}

DEVICE_INLINE bool searches_top_p(const row_view &row)
{
    return row.settings.sampling.top_k != 1 && row.settings.sampling.top_p < 1.0F;
}

/* ---- The histograms */

/* Adds amount_of(logit) for this slice's ids: first in shared memory, so that few atomics go further. */
template <class Amount, class AmountOf>
DEVICE_INLINE void add_to_bins(Amount *totals, const ranking &order, AmountOf amount_of)
{
    const thread_logits logits = load_logits(order.logits, order.vocabulary);
    Amount(&bins)[DISTANCE_BINS] = static_shared<Amount[DISTANCE_BINS]>();
    for (uint32_t bin = threadIdx.x; bin < DISTANCE_BINS; bin += SLICE_THREADS) bins[bin] = 0;
    __syncthreads();
    each_id(order.vocabulary, [&](uint32_t i, uint32_t) {
        const Amount amount = amount_of(logits.at[i]);
        if (amount != 0) atomicAdd(&bins[distance_bin(order, logits.at[i])], amount);
    });
    __syncthreads();
    for (uint32_t bin = threadIdx.x; bin < DISTANCE_BINS; bin += SLICE_THREADS)
        if (bins[bin] != 0) atomicAdd(&totals[bin], bins[bin]);
}

static __global__ void __launch_bounds__(SLICE_THREADS) sample_histogram_kernel(sample_job job)
{
    take_turn();
    const row_view row = view_row(job);
    const bool lists = row.settings.shape.top > 0;
    if (row.settings.slot == SLOT_NONE || !(searches_top_k(row) || searches_top_p(row) || lists)) return;
    const top_keys tops = fold_slices(row.tops, job.slice_count);
    if (!is_valid(tops)) return;

    distance_histograms &histograms = row.selection->histograms;
    const ranking adjusted = ranking_of(row, tops, true);
    const auto one = [](float) { return 1U; };
    if (searches_top_k(row)) add_to_bins(histograms.filter_counts, adjusted, one);
    if (searches_top_p(row))
        add_to_bins(histograms.filter_masses, adjusted,
                    [&](float logit) { return mass_of(adjusted, logit); });
    if (lists) add_to_bins(histograms.list_counts, ranking_of(row, tops, shows_processed(row.settings)), one);
}

/* ---- Running totals */

struct crossing {
    uint32_t index; /* Of the amount with which the total reaches the target. */
    mass remaining; /* What the amounts before it leave of the target. */
};

/* The sum of `own` over the threads before this one. Holds a barrier. */
DEVICE_INLINE mass total_before(mass own)
{
    struct warp_totals {
        mass of[SELECT_THREADS / WARP_LANES];
    } &totals = static_shared<warp_totals>();
    mass through = sum_up_to_lane(own);
    if (this_lane() == WARP_LANES - 1) totals.of[this_warp()] = through;
    __syncthreads();
    for (uint32_t warp = 0; warp < this_warp(); warp++) through += totals.of[warp];
    return through - own;
}

/* `target` is from 1 to the sum of the amounts. Also a barrier. */
template <uint32_t Count, class Amount>
DEVICE_INLINE crossing find_crossing(const Amount (&amounts)[Count], mass target)
{
    constexpr uint32_t SHARE = Count / SELECT_THREADS;
    const uint32_t first = threadIdx.x * SHARE;
    mass own[SHARE], own_total = 0;
#pragma unroll
    for (uint32_t i = 0; i < SHARE; i++) own_total += own[i] = amounts[first + i];

    crossing &found = static_shared<crossing>();
    mass before = total_before(own_total);
#pragma unroll
    for (uint32_t i = 0; i < SHARE; before += own[i++])
        if (before < target && target <= before + own[i]) found = {first + i, target - before};
    __syncthreads();
    return found;
}

/* ---- The keys of one bin */

struct gathered_keys {
    uint64_t keys[MOST_GATHERED_KEYS];
    uint32_t count; /* If it is above the room, as for a row of equal logits, the row is read each time. */
};

/* Calls visit(key) for this thread's share of the bin. Many loads start at once, to hide their latency. */
template <class Visit> DEVICE_INLINE void scan_row(const ranking &order, uint32_t bin, Visit visit)
{
    constexpr uint32_t LOADS = 16;
    for (uint32_t first = threadIdx.x; first < order.vocabulary; first += LOADS * SELECT_THREADS) {
        uint32_t matches = 0;
#pragma unroll
        for (uint32_t i = 0; i < LOADS; i++) {
            const uint32_t id = first + i * SELECT_THREADS;
            const float logit = order.logits[min(id, order.vocabulary - 1)];
            matches |= uint32_t{id < order.vocabulary && distance_bin(order, logit) == bin} << i;
        }
        for (; matches != 0; matches &= matches - 1) {
            const uint32_t id = first + (__ffs(matches) - 1) * SELECT_THREADS;
            visit(logit_key(order.logits[id], id));
        }
    }
}

DEVICE_INLINE void gather_bin(const ranking &order, uint32_t bin)
{
    gathered_keys &gathered = static_shared<gathered_keys>();
    if (threadIdx.x == 0) gathered.count = 0;
    __syncthreads();
    scan_row(order, bin, [&](uint64_t key) {
        const uint32_t place = atomicAdd(&gathered.count, 1);
        if (place < MOST_GATHERED_KEYS) gathered.keys[place] = key;
    });
    __syncthreads();
}

struct key_range {
    uint64_t low, high; /* Both included. */
};

DEVICE_INLINE key_range merged(key_range a, key_range b)
{
    return {min(a.low, b.low), max(a.high, b.high)};
}

/* Calls visit(key) for this thread's share of the gathered bin's keys within `range`. */
template <class Visit>
DEVICE_INLINE void each_key(const ranking &order, uint32_t bin, key_range range, Visit visit)
{
    const auto visit_in_range = [&](uint64_t key) {
        if (key >= range.low && key <= range.high) visit(key);
    };
    const gathered_keys &gathered = static_shared<gathered_keys>();
    if (gathered.count > MOST_GATHERED_KEYS) return scan_row(order, bin, visit_in_range);
    for (uint32_t i = threadIdx.x; i < gathered.count; i += SELECT_THREADS) visit_in_range(gathered.keys[i]);
}

/* The key of the bin at which a total reaches the target. Each round shrinks the range to the keys that
 * it holds and splits that evenly, so a round or two is usual. */
DEVICE_INLINE uint64_t select_in_bin(const ranking &order, crossing bin, bool by_mass)
{
    gather_bin(order, bin.index);
    mass(&digits)[SELECT_THREADS] = static_shared<mass[SELECT_THREADS]>();
    mass target = bin.remaining;
    for (key_range range = {0, UINT64_MAX};;) {
        key_range held = {UINT64_MAX, 0};
        each_key(order, bin.index, range, [&](uint64_t key) { held = merged(held, {key, key}); });
        digits[threadIdx.x] = 0;
        range = block_fold(held);
        if (range.low >= range.high) return range.high;

        const uint32_t span_bits = 64 - __clzll(static_cast<long long>(range.high - range.low));
        const uint32_t shift = max(span_bits, DIGIT_BITS) - DIGIT_BITS;
        each_key(order, bin.index, range, [&](uint64_t key) {
            atomicAdd(&digits[(range.high - key) >> shift], by_mass ? mass_of(order, key_logit(key)) : 1);
        });
        __syncthreads();
        const crossing digit = find_crossing(digits, target);
        target = digit.remaining;
        range.high -= uint64_t{digit.index} << shift;
        range.low = range.high - min(range.high - range.low, (uint64_t{1} << shift) - 1);
    }
}

/* ---- The searches */

/* The mass of the keys down to `last_key`, which lies in `last_bin`. Unless that is DISTANCE_BINS, for
 * all keys, it must be the bin last gathered. */
DEVICE_INLINE mass mass_down_to(const ranking &order, const mass *bins, uint32_t last_bin, uint64_t last_key)
{
    mass own = 0;
    for (uint32_t bin = threadIdx.x; bin < last_bin; bin += SELECT_THREADS) own += bins[bin];
    if (last_bin < DISTANCE_BINS)
        each_key(order, last_bin, {last_key, UINT64_MAX},
                 [&](uint64_t key) { own += mass_of(order, key_logit(key)); });
    return block_fold(own);
}

/* min_p is left to those who read the result, as it needs no search. */
DEVICE_INLINE uint64_t select_last_kept(const row_view &row, top_keys tops)
{
    const sampling &filters = row.settings.sampling;
    const distance_histograms &histograms = row.selection->histograms;
    const ranking order = ranking_of(row, tops, true);
    uint64_t last_key = filters.top_k == 1 ? tops.adjusted : 0;
    crossing last_bin = {DISTANCE_BINS, 0};
    if (searches_top_k(row)) {
        last_bin = find_crossing(histograms.filter_counts, filters.top_k);
        last_key = select_in_bin(order, last_bin, false);
    }
    if (!searches_top_p(row)) return last_key;
    const mass total = mass_down_to(order, histograms.filter_masses, last_bin.index, last_key);
    return select_in_bin(order, find_crossing(histograms.filter_masses, top_p_mass(total, filters.top_p)),
                         true);
}

/* blockIdx.y is a select_goal. */
static __global__ void __launch_bounds__(SELECT_THREADS) sample_select_kernel(sample_job job)
{
    take_turn();
    const row_view row = view_row(job);
    if (row.settings.slot == SLOT_NONE || (blockIdx.y == SELECT_LISTED && row.settings.shape.top == 0))
        return;
    const top_keys tops = fold_slices(row.tops, job.slice_count);
    if (!is_valid(tops)) return;

    if (blockIdx.y == SELECT_KEPT) {
        const uint64_t key = select_last_kept(row, tops);
        if (threadIdx.x == 0) row.selection->last_kept = key;
    } else {
        const crossing bin = find_crossing(row.selection->histograms.list_counts, row.settings.shape.top);
        const uint64_t key = select_in_bin(ranking_of(row, tops, shows_processed(row.settings)), bin, false);
        if (threadIdx.x == 0) row.selection->last_listed = key;
    }
}
