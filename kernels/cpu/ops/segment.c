#include "kernels/cpu/ops/segment.h"

#include "kernels/cpu/ops/kv_fetch.h"
#include "kernels/cpu/ops/softmax.h"

/* The work of one tile of queries. Keys are counted from the segment's first. */
struct segment {
    const struct segment_args *args;
    const float *queries;
    struct partial *out;
    struct key_range any; /* From the first that any query sees to the last. */
    struct kv_fetch fetch;
    struct tile_scores tile;
};

static struct key_range keys_within(struct key_range keys, uint32_t first_key)
{
    return (struct key_range){MIN(MAX(keys.first, first_key) - first_key, SEGMENT_KEYS),
                              MIN(MAX(keys.end, first_key) - first_key, SEGMENT_KEYS)};
}

/* ---- Products */

/* Multiplies an even number of inputs, from 2 to 16. */
INLINE void multiply_piece(struct tile *tile, struct tile_shape shape, struct tile_operands operands,
                           size_t inputs, struct kv_fetch *fetch)
{
    kv_fetch_step(fetch);
    const float *end = operands.in + inputs;
#pragma GCC unroll 1
    do {
        tile_step_two(tile, shape, HAS_BF16_DOT && shape.type == NUMBER_BF16, &operands);
        tile_advance(shape, &operands);
    } while (operands.in != end);
}

/* ---- Scores */

/* Scores whole blocks. A slot that is masked or stale spoils only its own lane, which is not used. */
INLINE void score_blocks(struct tile_shape shape, struct segment *segment, uint32_t key)
{
    const struct segment_args *args = segment->args;
    struct tile_operands operands = {.in = segment->queries, .row_stride = QUERY_STRIDE, .pair_stride = 2};
    FOR_UNROLLED(c, shape.panels)
        operands.panels[c] =
            args->blocks->keys[MIN(key + c * LANES, segment->any.end - 1) / TOKENS_PER_BLOCK];
    struct tile tile;
    tile_clear(&tile, shape);
    for (uint32_t i = 0; i < args->head_size; i += LANES) {
        multiply_piece(&tile, shape, operands, MIN(args->head_size - i, LANES), &segment->fetch);
        operands.in += LANES;
        FOR_UNROLLED(c, shape.panels) operands.panels[c] += kv_value_panel_bytes(shape.type);
    }
    tile_store(&tile, shape, &segment->tile.scores[0][key], SCORE_STRIDE);
}

INLINE void score(int rows, enum number_type type, struct segment *segment)
{
    const struct tile_shape shape = tile_shape_for(rows, type);
    const struct tile_shape half = {rows, shape.panels == TILE_PANELS ? TILE_PANELS / 2 : 0, type};
    uint32_t key = block_start(segment->any.first);
    for (; key + half.panels * LANES < segment->any.end; key += shape.panels * LANES)
        score_blocks(shape, segment, key);
    if (half.panels && key < segment->any.end) score_blocks(half, segment, key);
}

/* ---- Values */

/* Adds one key's value for those queries that see it. A masked value may be NaN, so it must be skipped, not
 * weighted by zero. `operands` are those of the key's pair. */
INLINE void mix_key(struct tile *tile, struct tile_shape shape, const struct tile_operands *operands,
                    const struct key_range *visible, uint32_t key)
{
    FOR_UNROLLED(r, shape.rows) {
        if (key < visible[r].first || key >= visible[r].end) continue;
        const uint32_t bits = float_to_bits(operands->in[r * SCORE_STRIDE + key % 2]);
        const float weight = float_from_bits(shape.type == NUMBER_BF16 ? bits & 0xffff0000 : bits);
        FOR_UNROLLED(c, shape.panels)
            tile_add(&tile->sums[r][c], weight, panel_vector(operands->panels[c], shape.type, key % 2));
    }
}

/* Sums the weighted values of the panels from `panel` on. Whole pairs of keys that all the queries see go
 * together, and the keys before and after go one by one. */
INLINE void mix_panels(struct tile_shape shape, struct segment *segment, size_t panel)
{
    const struct segment_args *args = segment->args;
    const size_t last_panel = (args->head_size - 1) / LANES;
    const struct key_range shared = {ROUND_UP(segment->tile.visible[shape.rows - 1].first, 2),
                                     segment->tile.visible[0].end / 2 * 2};
    struct tile tile;
    tile_clear(&tile, shape);
    for (uint32_t key = segment->any.first, end; key < segment->any.end; key = end) {
        const char *values = args->blocks->keys[key / TOKENS_PER_BLOCK] + args->head_bytes +
                             key % TOKENS_PER_BLOCK / 2 * tile_pair_bytes(shape.type);
        struct tile_operands operands = {
            .in = &segment->tile.scores[0][key - key % 2], .row_stride = SCORE_STRIDE, .pair_stride = 2};
        FOR_UNROLLED(c, shape.panels)
            operands.panels[c] = values + MIN(panel + c, last_panel) * kv_value_panel_bytes(shape.type);
        const bool together = key >= shared.first && key < shared.end;
        end = together ? MIN(block_start(key) + TOKENS_PER_BLOCK, shared.end) : key + 1;
        if (__builtin_expect(together, true))
            multiply_piece(&tile, shape, operands, end - key, &segment->fetch);
        else
            mix_key(&tile, shape, &operands, segment->tile.visible, key);
    }
    tile_store(&tile, shape, segment->out->sums + panel * LANES,
               partial_bytes(args->head_size) / sizeof(float));
}

INLINE void mix(int rows, enum number_type type, struct segment *segment)
{
    const struct tile_shape shape = tile_shape_for(rows, type);
    for (size_t panel = 0; panel * LANES < segment->args->head_size; panel += shape.panels)
        mix_panels(shape, segment, panel);
}

/* ---- Tiles */

/* Calls function(ROWS, TYPE, segment) with constants. */
#define WITH_ROWS_AND_TYPE(rows, function, segment)                               \
    switch ((segment)->args->type) {                                              \
    case NUMBER_F32: WITH_TILE_ROWS(rows, function, NUMBER_F32, segment) break;   \
    case NUMBER_F16: WITH_TILE_ROWS(rows, function, NUMBER_F16, segment) break;   \
    case NUMBER_BF16: WITH_TILE_ROWS(rows, function, NUMBER_BF16, segment) break; \
    }

__attribute__((noinline)) static void score_tile(struct segment *segment, uint32_t rows)
{
    WITH_ROWS_AND_TYPE(rows, score, segment)
}

__attribute__((noinline)) static void mix_tile(struct segment *segment, uint32_t rows)
{
    WITH_ROWS_AND_TYPE(rows, mix, segment)
}

/* Several tiles have the time to fetch all of the next segment. A lone one waits for memory, and does best
 * to fetch just ahead of itself, so that what it fetched is still in the nearest cache. But if it takes
 * several passes over the values, the first would overtake that. */
static void plan_fetching(struct kv_fetch *fetch, const struct segment_args *args)
{
    const uint32_t tiles = DIVIDE_UP(args->count, TILE_ROWS), panels = DIVIDE_UP(args->head_size, LANES);
    const uint32_t at_once = tile_shape_for((int)next_tile_rows(args->count), args->type).panels;
    const uint32_t lead = tiles == 1 && panels <= at_once ? 2 * FETCH_STREAMS : SEGMENT_BLOCKS;
    fetch->count = fetch->next = 0;
    /* So little work lies between these loads that they keep memory busy by themselves. */
    if (PARTS == 1 && args->count == 1 && args->type == NUMBER_F32) return;
    kv_fetch_add(fetch, args->blocks, lead, SEGMENT_BLOCKS, 0);
    if (tiles == 1) kv_fetch_add(fetch, args->blocks, 0, SEGMENT_BLOCKS, args->head_bytes);
    kv_fetch_add(fetch, args->ahead, 0, lead, 0);
    if (tiles > 1) kv_fetch_add(fetch, args->ahead, 0, SEGMENT_BLOCKS, args->head_bytes);
    const uint32_t blocks = args->blocks->end - args->blocks->first;
    kv_fetch_start(fetch, args->head_bytes, 2 * tiles * DIVIDE_UP(blocks * panels, at_once));
}

/* A prompt's queries and results are too many for the near caches, and a head's lie far apart. */
INLINE void fetch_rows(const struct query_note *notes, uint32_t count, uint32_t head_size)
{
    for (uint32_t q = 0; q < count; q++) {
        for (uint32_t i = 0; i < head_size; i += LANES) {
            fetch_far((const char *)(notes[q].next_query + i));
            fetch_far((const char *)(notes[q].out + i));
        }
    }
}

void ISA(cpu_attend_segment)(const struct segment_args *args)
{
    struct segment segment;
    segment.args = args;
    plan_fetching(&segment.fetch, args);
    for (uint32_t first = 0, rows; first < args->count; first += rows) {
        rows = next_tile_rows(args->count - first);
        segment.queries = args->queries + (size_t)first * QUERY_STRIDE;
        segment.out = partial_at(args->out, first, args->head_size);
        for (uint32_t q = 0; q < rows; q++)
            segment.tile.visible[q] = keys_within(args->notes[first + q].visible, args->first_key);
        segment.any = (struct key_range){segment.tile.visible[0].first, segment.tile.visible[rows - 1].end};
        if (args->last) fetch_rows(args->notes + first, rows, args->head_size);
        score_tile(&segment, rows);
        ISA(cpu_weigh_scores)(&segment.tile, rows, args->type == NUMBER_BF16);
        mix_tile(&segment, rows);
        for (uint32_t q = 0; q < rows; q++) {
            struct partial *partial = partial_at(segment.out, q, args->head_size);
            partial->highest = segment.tile.highest[q];
            partial->total = segment.tile.total[q];
        }
    }
}
