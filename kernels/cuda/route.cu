/* Routing, in two kernels: a block for each row picks its experts, and a block for each expert lists its
 * picks. Both find places by counting what comes before, so they need no atomics and no order among threads.
 */
#include "kernels/cuda/kernel.cuh"
#include "kernels/math/routing.h"

namespace
{

/* ---- Picking, with a thread for each expert */

struct row_ranking {
    uint64_t keys[MAX_EXPERTS], group_keys[MAX_EXPERTS / 2];
    float merits[MAX_EXPERTS];
    float warp_sums[WARP_LANES];
    float best_logit;
};

DEVICE_INLINE uint32_t rank_among(const uint64_t *keys, uint32_t count, uint64_t own)
{
    uint32_t better = 0;
#pragma unroll 4
    for (uint32_t i = 0; i < count; i++) better += keys[i] > own;
    return better;
}

/* Holds barriers. */
DEVICE_INLINE bool is_in_kept_group(const routing &rules, row_ranking &row, float merit)
{
    const uint32_t own = threadIdx.x, size = rules.experts / rules.groups;
    row.merits[own] = merit;
    __syncthreads();
    if (own < rules.groups)
        row.group_keys[own] = routing_key(routing_group_merit(&row.merits[own * size], size), own);
    __syncthreads();
    return own < rules.experts &&
           rank_among(row.group_keys, rules.groups, row.group_keys[own / size]) < rules.kept_groups;
}

/* At least top_k for an expert that is not picked. Holds barriers. */
DEVICE_INLINE uint32_t rank_expert(const route_args &args, row_ranking &row, const float *logits)
{
    const routing rules = args.routing;
    const uint32_t expert = threadIdx.x;
    bool takes_part = expert < rules.experts;
    const float merit = takes_part ? routing_merit(rules.scoring, logits, args.choice_bias, expert) : 0.0F;
    if (routing_has_groups(&rules)) takes_part = is_in_kept_group(rules, row, merit);
    row.keys[expert] = takes_part ? routing_key(merit, expert) : 0;
    __syncthreads();
    return rank_among(row.keys, rules.experts, row.keys[expert]);
}

__global__ void __launch_bounds__(MAX_EXPERTS) pick_kernel(route_args args)
{
    take_turn();
    const routing rules = args.routing;
    const uint32_t expert = threadIdx.x;
    uint32_t *experts = args.picks.experts + size_t{blockIdx.x} * rules.top_k;
    float *weights = args.picks.weights + size_t{blockIdx.x} * rules.top_k;
    if (args.rows[blockIdx.x].slot == SLOT_NONE) {
        if (threadIdx.x < rules.top_k) experts[threadIdx.x] = EXPERT_NONE, weights[threadIdx.x] = 0.0F;
        return;
    }

    row_ranking &row = static_shared<row_ranking>();
    const float *logits = args.logits + size_t{blockIdx.x} * rules.experts;
    const float logit = expert < rules.experts ? logits[expert] : 0.0F;
    const uint32_t rank = rank_expert(args, row, logits);
    if (rank == 0) row.best_logit = logit;
    __syncthreads();

    const bool picked = rank < rules.top_k,
               summed = routing_sums_all(&rules) ? expert < rules.experts : picked;
    const float score = summed ? routing_score(rules.scoring, logit, row.best_logit) : 0.0F;
    const float sum = block_sum(float_is_finite(logit) ? score : NAN, row.warp_sums);
    if (!picked) return;
    const float weight = float_is_finite(sum) ? routing_weight(&rules, score, sum) : NAN;
    experts[rank] = expert;
    weights[rank] = args.expert_scales ? weight * args.expert_scales[expert] : weight;
}

/* ---- Listing */

/* A lane looks at this many picks at once, so that their loads overlap. */
constexpr uint32_t LANE_PICKS = 4, WARP_PICKS = LANE_PICKS * WARP_LANES, MOST_LISTING_WARPS = 16;

struct warp_counts {
    uint32_t lower[MOST_LISTING_WARPS], own[MOST_LISTING_WARPS];
};

/* Calls visit(the number of this lane's first pick, their experts) along this warp's stretch of the picks. */
template <class Visit> DEVICE_INLINE void walk_picks(const picks &all, Visit visit)
{
    const uint32_t count = all.rows * all.top_k,
                   stretch = DIVIDE_UP(count, blockDim.x * LANE_PICKS) * WARP_PICKS;
    const uint32_t end = MIN((this_warp() + 1) * stretch, count);
#pragma unroll 1
    for (uint32_t start = this_warp() * stretch; start < end; start += WARP_PICKS) {
        const uint32_t first = start + this_lane() * LANE_PICKS;
        uint32_t experts[LANE_PICKS];
#pragma unroll
        for (uint32_t i = 0; i < LANE_PICKS; i++)
            experts[i] = first + i < end ? all.experts[first + i] : EXPERT_NONE;
        visit(first, experts);
    }
}

/* Where the picks of expert blockIdx.x in this warp's stretch begin in the list. Holds a barrier. */
DEVICE_INLINE uint32_t first_place(const picks &all)
{
    uint32_t lower = 0, own = 0;
    walk_picks(all, [&](uint32_t, const uint32_t(&experts)[LANE_PICKS]) {
        for (const uint32_t expert : experts) lower += expert < blockIdx.x, own += expert == blockIdx.x;
    });
    lower = __reduce_add_sync(ALL_LANES, lower);
    own = __reduce_add_sync(ALL_LANES, own);
    warp_counts &counts = static_shared<warp_counts>();
    if (this_lane() == 0) counts.lower[this_warp()] = lower, counts.own[this_warp()] = own;
    __syncthreads();
    uint32_t place = 0;
    for (uint32_t warp = 0; warp < blockDim.x / WARP_LANES; warp++)
        place += counts.lower[warp] + (warp < this_warp() ? counts.own[warp] : 0);
    return place;
}

/* One more block than there are experts finds the list's end. */
__global__ void __launch_bounds__(MOST_LISTING_WARPS *WARP_LANES) list_picks_kernel(picks all)
{
    take_turn();
    uint32_t place = first_place(all);
    if (threadIdx.x == 0) all.starts[blockIdx.x] = place;
    walk_picks(all, [&](uint32_t first, const uint32_t(&experts)[LANE_PICKS]) {
        uint32_t own = 0;
        for (const uint32_t expert : experts) own += expert == blockIdx.x;
        const uint32_t total = __reduce_add_sync(ALL_LANES, own);
        if (total == 0) return;
        uint32_t *to = all.by_expert + place + sum_up_to_lane(own) - own;
#pragma unroll
        for (uint32_t i = 0; i < LANE_PICKS; i++)
            if (experts[i] == blockIdx.x) *to++ = first + i;
        place += total;
    });
}

} // namespace

void cuda_route(backend *backend, const route_args *args)
{
    const uint32_t experts = args->routing.experts, rows = args->picks.rows;
    CHECK(experts <= MAX_EXPERTS && args->routing.top_k == args->picks.top_k);
    device_launch(device_of(backend), "picking experts", pick_kernel,
                  {dim3(rows), ROUND_UP(experts, WARP_LANES)}, *args);
    const uint32_t warps = MIN(MAX(DIVIDE_UP(rows * args->picks.top_k, WARP_PICKS), 1), MOST_LISTING_WARPS);
    device_launch(device_of(backend), "listing picks", list_picks_kernel,
                  {dim3(experts + 1), warps * WARP_LANES}, args->picks);
}
