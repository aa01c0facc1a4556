/* Attention's splits, and the list that says which of them each block takes. The splits decide bits. The
 * list decides none, so it may follow the batch, the card and the order in which threads happen to run. */
#pragma once

#include "kernels/cuda/attention_tile.cuh"

/* Short splits give a short context many blocks; long ones keep a long context's merge quick. */
constexpr uint32_t SHORT_SPLIT_KEYS = 128, LONG_SPLIT_KEYS = 512, LONG_SPLITS_FROM = 4096;

MATH_INLINE uint32_t split_of(uint32_t position)
{
    if (position < LONG_SPLITS_FROM) return position / SHORT_SPLIT_KEYS;
    return LONG_SPLITS_FROM / SHORT_SPLIT_KEYS + (position - LONG_SPLITS_FROM) / LONG_SPLIT_KEYS;
}

static inline uint32_t splits_below(uint32_t position_limit)
{
    return split_of(MAX(position_limit, 1) - 1) + 1;
}

/* The first place at or after `position` where a split begins. */
DEVICE_INLINE uint32_t next_boundary(uint32_t position)
{
    return position < LONG_SPLITS_FROM ? ROUND_UP(position, SHORT_SPLIT_KEYS)
                                       : ROUND_UP(position, LONG_SPLIT_KEYS);
}

DEVICE_INLINE key_range visible_from(const attention_args &args, uint32_t position)
{
    const uint32_t end = position + 1;
    const uint32_t window_begin = args.window != 0 && end > args.window ? end - args.window : 0;
    return {MAX(window_begin, args.first_key), end};
}

/* Where the results of a spread run lie, as [rows, query heads, splits]. */
struct result_area {
    uint32_t first_result, first_split;
    uint32_t splits; /* 0 for a run that is not spread. */
};

DEVICE_INLINE result_area area_of_row(const attention_args &args, result_area area, uint32_t row_in_run)
{
    area.first_result += row_in_run * args.heads.queries * area.splits;
    return area;
}

/* Within the area's first row. */
DEVICE_INLINE uint32_t result_index(result_area area, uint32_t head, uint32_t split)
{
    return area.first_result + head * area.splits + split - area.first_split;
}

/* Some of a run's keys, for every head. They begin and end with a split or with the run's own range. */
struct alignas(uint4) work_piece {
    batch_run run;
    batch_row first;
    key_range keys; /* May be empty. */
    result_area area;
};

struct spread_row {
    uint32_t row, position;
    result_area area;
};

/* Its arrays are device memory. */
struct work_list {
    work_piece *pieces;
    uint32_t piece_count; /* Enough for any lengths. Those that are not needed have no keys. */
    spread_row *spread_rows;
    uint32_t *spread_row_count;
};

/* A multiple of 256. */
size_t work_list_bytes(uint32_t rows);

/* Launches the kernel that writes the list into `memory`. A run is not spread if its results would pass
 * `result_room`. */
work_list list_work(cuda_device *device, const attention_args &args, void *memory, uint32_t result_room);
