/* Lists attention's work on the device, where a replayed graph finds the sequences' lengths.
 *
 * Each run is cut into pieces of about the same number of keys, so one long sequence is spread over the
 * card while the short ones beside it stay whole. */
#include "kernels/cuda/attention_work.cuh"

namespace
{

constexpr uint32_t THREADS = 256;

/* Two blocks run on a multiprocessor at once, so this makes two waves. */
constexpr uint32_t BLOCKS_PER_MULTIPROCESSOR = 4, MOST_WANTED_PIECES = 2048;

/* Spreading costs a result for each row and split, so a run's pieces grow with every so many rows. */
constexpr uint32_t CHEAP_ROWS = 4;

struct list_job {
    attention_args args;
    work_list list;
    uint32_t wanted_pieces, result_room;
};

/* An atomic sum of 64 bits is a slow loop in shared memory, so only one lane of each warp adds to `keys`. */
struct tallies {
    unsigned long long keys;
    uint32_t results, pieces, spread_rows;
};

/* All of a run, as one piece. */
DEVICE_INLINE work_piece whole_run(const attention_args &args, uint32_t index)
{
    const batch_run run = args.batch.runs[index];
    if (run.row_count == 0) return {};
    const batch_row first = args.batch.rows[run.first_row];
    return {run, first, {visible_from(args, first.position).begin, first.position + run.row_count}, {}};
}

DEVICE_INLINE uint32_t length_of(key_range keys)
{
    return keys.end - keys.begin;
}

/* Over a batch, these add up to at most wanted_pieces and one for each run. */
DEVICE_INLINE uint32_t count_pieces(const list_job &job, const work_piece &whole, uint64_t batch_keys)
{
    const uint64_t share =
        DIVIDE_UP(batch_keys * DIVIDE_UP(whole.run.row_count, CHEAP_ROWS), job.wanted_pieces);
    const uint32_t keys = length_of(whole.keys);
    return share >= keys ? 1 : DIVIDE_UP(keys, static_cast<uint32_t>(share));
}

/* Has no splits if there is no room. Fewer than wanted_pieces runs ask, so the tally cannot overflow. */
DEVICE_INLINE result_area claim_area(const list_job &job, const work_piece &whole, uint32_t splits,
                                     tallies &taken)
{
    const uint64_t results = uint64_t{whole.run.row_count} * job.args.heads.queries * splits;
    if (results > job.result_room) return {};
    const uint32_t first = atomicAdd(&taken.results, static_cast<uint32_t>(results));
    if (first + results > job.result_room) return {};
    return {first, split_of(whole.keys.begin), splits};
}

/* The whole splits that fall to one of `count` pieces. There may be none. */
DEVICE_INLINE key_range share_of(key_range keys, uint32_t index, uint32_t count)
{
    const uint32_t share = DIVIDE_UP(length_of(keys), count), begin = keys.begin + index * share;
    return {index == 0 ? begin : next_boundary(begin), MIN(next_boundary(begin + share), keys.end)};
}

DEVICE_INLINE void list_spread_rows(const list_job &job, const work_piece &whole, tallies &taken)
{
    spread_row *rows = job.list.spread_rows + atomicAdd(&taken.spread_rows, whole.run.row_count);
    for (uint32_t i = 0; i < whole.run.row_count; i++)
        rows[i] = {whole.run.first_row + i, whole.first.position + i, area_of_row(job.args, whole.area, i)};
}

DEVICE_INLINE void list_run(const list_job &job, work_piece piece, tallies &taken)
{
    const key_range keys = piece.keys;
    const uint32_t splits = split_of(keys.end - 1) + 1 - split_of(keys.begin);
    uint32_t count = MIN(count_pieces(job, piece, taken.keys), splits);
    if (count > 1) piece.area = claim_area(job, piece, splits, taken);
    if (piece.area.splits > 0)
        list_spread_rows(job, piece, taken);
    else
        count = 1;
    work_piece *pieces = job.list.pieces + atomicAdd(&taken.pieces, count);
    for (uint32_t i = 0; i < count; i++) {
        piece.keys = share_of(keys, i, count);
        pieces[i] = piece;
    }
}

/* One block. No kernel writes a batch, so it is read while the kernel before this one still runs. */
__global__ void __launch_bounds__(THREADS) list_work_kernel(list_job job)
{
    const uint32_t run_count = job.args.batch.run_count;
    tallies &taken = static_shared<tallies>();
    if (threadIdx.x == 0) taken = {};
    __syncthreads();
    for (uint32_t run = threadIdx.x; run - this_lane() < run_count; run += THREADS) {
        const uint32_t keys = run < run_count ? length_of(whole_run(job.args, run).keys) : 0;
        const uint32_t warp_keys = __reduce_add_sync(ALL_LANES, keys);
        if (this_lane() == 0) atomicAdd(&taken.keys, warp_keys);
    }
    __syncthreads();

    take_turn();
    for (uint32_t run = threadIdx.x; run < run_count; run += THREADS) {
        const work_piece whole = whole_run(job.args, run);
        if (whole.run.row_count > 0) list_run(job, whole, taken);
    }
    __syncthreads();
    for (uint32_t i = taken.pieces + threadIdx.x; i < job.list.piece_count; i += THREADS)
        job.list.pieces[i].keys = {};
    if (threadIdx.x == 0) *job.list.spread_row_count = taken.spread_rows;
}

} // namespace

size_t work_list_bytes(uint32_t rows)
{
    const size_t pieces = size_t{rows} + MOST_WANTED_PIECES;
    return ROUND_UP(pieces * sizeof(work_piece) + rows * sizeof(spread_row) + sizeof(uint32_t), 256);
}

work_list list_work(cuda_device *device, const attention_args &args, void *memory, uint32_t result_room)
{
    const batch &rows = args.batch;
    CHECK(rows.run_count <= rows.row_count && result_room <= UINT32_MAX / MOST_WANTED_PIECES);
    const uint32_t wanted = MIN(
        DIVIDE_UP(device->multiprocessors * BLOCKS_PER_MULTIPROCESSOR, args.heads.keys), MOST_WANTED_PIECES);
    const size_t all_splits = size_t{rows.run_count} * splits_below(rows.position_limit);

    work_list list;
    list.pieces = static_cast<work_piece *>(memory);
    list.piece_count = static_cast<uint32_t>(MIN(rows.run_count + wanted, all_splits));
    list.spread_rows = reinterpret_cast<spread_row *>(list.pieces + list.piece_count);
    list.spread_row_count = reinterpret_cast<uint32_t *>(list.spread_rows + rows.row_count);
    device_launch(device, "listing attention's work", list_work_kernel, {dim3(1), THREADS},
                  list_job{args, list, wanted, result_room});
    return list;
}
