/* store_kv and attention, which are tested together because the cache's layout is the back end's own. */
#include <math.h>
#include <string.h>

#include "common/bounds.h"
#include "common/numbers.h"
#include "kernels/math/formats.h"
#include "tests/kernels/batches.h"
#include "tests/kernels/cases/cases.h"

enum { SLOTS = 3, MARGIN = 64, BLOCK_ALIGNMENT_BYTES = 256 };

enum { NORM_QUERIES = 1, NORM_KEYS = 2, NORM_VALUES = 4, NORM_BOTH = 3, NORM_ALL = 7 };

/* What fills the blocks that follow the sequences' own. A maximum would pass over NaN alone. */
static const float strange_numbers[] = {NAN, INFINITY, -1e30F};

struct attention_shape {
    struct head_shape heads;
    uint32_t lengths[SLOTS]; /* The first is the greatest. */
    uint32_t attended;       /* Only this many of a sequence's last positions attend. */
    uint32_t window, first_key;
    uint32_t norms;
    bool rotated;
    uint32_t rotary_size;
    float sink;             /* Unless it is 0, each head has a sink within 2 of it. */
    uint32_t demanded_size; /* Of another layer's larger heads. */
    bool last_is_nan;       /* As a rejected draft token's activations may be. */
    bool played_once;       /* Where other schedules would reach nothing that other cases do not. */
};

/* Arrays here are [SLOTS, lengths[0], ...]. */
struct scene {
    struct attention_shape shape;
    float *qkv;
    struct store_kv_args store; /* All but the batch's own. */
    const float *sinks;
    struct sequence_tables tables;
};

struct results {
    float *queries, *out;
};

/* How a scene is cut into batches. */
struct schedule {
    uint32_t chunk; /* The most rows that a batch takes from one sequence. */
    bool alone;     /* One sequence a batch. */
    bool forgets;   /* Blocks that have left the window are swapped for strange ones. */
    struct batch_style style;
};

static size_t qkv_width(struct head_shape heads)
{
    return (size_t)(heads.queries + 2 * heads.keys) * heads.size;
}

static size_t place_of(const struct scene *scene, uint32_t slot, uint32_t position)
{
    return (size_t)slot * scene->shape.lengths[0] + position;
}

static struct piece attended_piece(const struct attention_shape *shape, uint32_t slot)
{
    const uint32_t count = MIN(shape->attended, shape->lengths[slot] - shape->first_key);
    return (struct piece){slot, shape->lengths[slot] - count, count};
}

static struct kv_layer cache_create(struct trial *trial, const struct scene *scene)
{
    const size_t bytes =
        trial->backend->ops->kv_block_bytes(trial->backend, scene->shape.heads, &trial->reason);
    if (bytes == 0) trial_skip(trial);
    const size_t stride_bytes = ROUND_UP(bytes, BLOCK_ALIGNMENT_BYTES) + BLOCK_ALIGNMENT_BYTES;
    const size_t own_blocks = (size_t)SLOTS * scene->tables.block_stride;
    char *blocks = device_output(trial, NULL, stride_bytes * (own_blocks + COUNT_OF(strange_numbers)));

    const enum number_type type = trial->backend->operand_type;
    const size_t per_block = stride_bytes / number_bytes(type), count = COUNT_OF(strange_numbers) * per_block;
    float *floats = TRIAL_ARRAY(trial, float, count);
    for (size_t i = 0; i < count; i++) floats[i] = strange_numbers[i / per_block];
    device_write(trial, blocks + own_blocks * stride_bytes, numbers_from_floats(trial, type, floats, count),
                 count * number_bytes(type));
    return (struct kv_layer){blocks, stride_bytes};
}

/* A table in which every block that lies wholly before a piece's window is a strange one. */
static const uint32_t *forget_blocks(struct trial *trial, const struct scene *scene,
                                     const struct piece *pieces, uint32_t piece_count)
{
    const uint32_t stride = scene->tables.block_stride, count = SLOTS * stride, window = scene->shape.window;
    uint32_t *blocks = device_read(trial, scene->tables.blocks, count * sizeof *blocks);
    for (const struct piece *piece = pieces; piece < pieces + piece_count; piece++) {
        const uint32_t first_seen = piece->first + 1 - MIN(window, piece->first + 1);
        for (uint32_t i = 0; i < first_seen / TOKENS_PER_BLOCK; i++)
            blocks[piece->slot * stride + i] = count + random_below(trial, COUNT_OF(strange_numbers));
    }
    return device_words(trial, blocks, count);
}

static const float *gather_qkv(struct trial *trial, const struct scene *scene, const struct piece *pieces,
                               uint32_t piece_count, uint32_t rows)
{
    const size_t width = qkv_width(scene->shape.heads);
    float *qkv = device_output(trial, NULL, rows * width * sizeof(float)), *next = qkv;
    for (const struct piece *piece = pieces; piece < pieces + piece_count; next += piece++->count * width)
        device_write(trial, next, scene->qkv + place_of(scene, piece->slot, piece->first) * width,
                     piece->count * width * sizeof(float));
    return qkv;
}

static void scatter(struct trial *trial, const struct scene *scene, const struct piece *pieces,
                    uint32_t piece_count, struct grid grid, float *to)
{
    const float *next = grid_read(trial, grid);
    const size_t width = grid.width;
    for (const struct piece *piece = pieces; piece < pieces + piece_count; next += piece++->count * width)
        memcpy(to + place_of(scene, piece->slot, piece->first) * width, next,
               piece->count * width * sizeof(float));
}

/* Sharp enough that a single key can matter. A power of two leaves a query that is bf16 so. */
static float scale_of(const struct trial *trial, struct head_shape heads)
{
    const float scale = 6 / sqrtf((float)heads.size);
    return trial->rounds_factors ? float_from_bits(float_to_bits(scale) & FLOAT_INFINITY_BITS) : scale;
}

/* Stores the pieces, and with `results` also attends. */
static void run_batch(struct trial *trial, const struct scene *scene, const struct piece *pieces,
                      uint32_t piece_count, struct batch_style style, struct results *results)
{
    struct backend *backend = trial->backend;
    const struct head_shape heads = scene->shape.heads;
    struct store_kv_args store = scene->store;
    store.heads = heads;
    store.batch = batch_create(trial, scene->tables, pieces, piece_count, style);
    if (store.batch.row_count == 0) return;
    struct grid shape = {backend->operand_type, store.batch.row_count, .width = heads.queries * heads.size};
    const struct grid queries = grid_create(trial, shape, NULL);
    store.queries = queries.first;
    store.qkv = gather_qkv(trial, scene, pieces, piece_count, store.batch.row_count);
    backend->ops->store_kv(backend, &store);
    if (!results) return;

    shape.margin = MARGIN;
    const struct grid out = grid_create(trial, shape, NULL);
    const struct attention_args attention = {
        .out = out.first,
        .out_stride = out.stride,
        .queries = queries.first,
        .cache = store.cache,
        .heads = heads,
        .scale = scale_of(trial, heads),
        .sinks = scene->sinks,
        .window = scene->shape.window,
        .first_key = scene->shape.first_key,
        .batch = store.batch,
    };
    backend->ops->attention(backend, &attention);
    scatter(trial, scene, pieces, piece_count, queries, results->queries);
    scatter(trial, scene, pieces, piece_count, out, results->out);
}

static size_t result_count(const struct scene *scene)
{
    return place_of(scene, SLOTS, 0) * scene->shape.heads.queries * scene->shape.heads.size;
}

/* Plays the scene on a cache full of NaN. Rows that do not attend are left 0. */
static struct results play(struct trial *trial, struct scene scene, struct schedule schedule)
{
    scene.store.cache = cache_create(trial, &scene);
    struct piece pieces[SLOTS], left[SLOTS];
    for (uint32_t slot = 0; slot < SLOTS; slot++) {
        left[slot] = attended_piece(&scene.shape, slot);
        pieces[slot] = (struct piece){slot, scene.shape.first_key, left[slot].first - scene.shape.first_key};
    }
    run_batch(trial, &scene, pieces, SLOTS, schedule.style, NULL);

    struct results results = {TRIAL_ARRAY(trial, float, result_count(&scene)),
                              TRIAL_ARRAY(trial, float, result_count(&scene))};
    for (;;) {
        uint32_t count = 0;
        for (uint32_t slot = 0; slot < SLOTS && !(schedule.alone && count > 0); slot++) {
            const uint32_t rows = MIN(schedule.chunk, left[slot].count);
            if (rows > 0) pieces[count++] = (struct piece){slot, left[slot].first, rows};
            left[slot].first += rows;
            left[slot].count -= rows;
        }
        if (count == 0) return results;
        if (schedule.forgets && scene.shape.window)
            scene.tables.blocks = forget_blocks(trial, &scene, pieces, count);
        run_batch(trial, &scene, pieces, count, schedule.style, &results);
    }
}

static const struct schedule all_at_once = {.chunk = UINT32_MAX};

/* Compares the rows that attend in `part_scene`, which may have only the last of the heads. */
static void compare(struct trial *trial, const char *what, const struct scene *scene, struct results whole,
                    const struct scene *part_scene, struct results part)
{
    const size_t whole_width = (size_t)scene->shape.heads.queries * scene->shape.heads.size;
    const size_t width = (size_t)part_scene->shape.heads.queries * scene->shape.heads.size;
    for (uint32_t slot = 0; slot < SLOTS; slot++) {
        const struct piece piece = attended_piece(&part_scene->shape, slot);
        for (uint32_t i = 0; i + part_scene->shape.last_is_nan < piece.count; i++) {
            const size_t place = place_of(scene, slot, piece.first + i),
                         from = (place + 1) * whole_width - width;
            expect_same(trial, what, part.queries + place * width, whole.queries + from, width);
            expect_same(trial, what, part.out + place * width, whole.out + from, width);
        }
    }
}

/* The share of the rank that holds the last key head, and the last `queries` of its query heads. */
static struct scene last_share(struct trial *trial, const struct scene *scene, uint32_t queries)
{
    const struct head_shape all = scene->shape.heads, heads = {queries, 1, all.size};
    const size_t head_bytes = all.size * sizeof(float), places = place_of(scene, SLOTS, 0);
    struct scene share = *scene;
    share.shape.heads = heads;
    if (share.sinks) share.sinks += all.queries - queries;
    share.qkv = TRIAL_ARRAY(trial, float, qkv_width(heads) * places);
    for (size_t place = 0; place < places; place++) {
        const float *keys = scene->qkv + place * qkv_width(all) + all.queries * all.size;
        float *key = share.qkv + place * qkv_width(heads) + heads.queries * all.size;
        memcpy(key - heads.queries * all.size, keys - heads.queries * all.size, heads.queries * head_bytes);
        memcpy(key, keys + (all.keys - 1) * all.size, head_bytes);
        memcpy(key + all.size, keys + (2 * all.keys - 1) * all.size, head_bytes);
    }
    return share;
}

static void check_same_bits(struct trial *trial, const struct scene *scene, struct results whole)
{
    const struct schedule chunks = {
        .chunk = 23, .forgets = true, .style = {.ragged_runs = true, .padded = true}};
    compare(trial, "ragged chunks", scene, whole, scene, play(trial, *scene, chunks));

    struct scene ending = *scene;
    ending.shape.attended = MIN(3, scene->shape.attended);
    compare(trial, "single rows", scene, whole, &ending,
            play(trial, ending, (struct schedule){.chunk = 1, .alone = true}));
    compare(trial, "a decode step", scene, whole, &ending,
            play(trial, ending, (struct schedule){.chunk = 1, .forgets = true, .style.padded = true}));

    const uint32_t group = scene->shape.heads.queries / scene->shape.heads.keys;
    if (scene->shape.heads.keys > 1) {
        const struct scene share = last_share(trial, scene, group);
        compare(trial, "a share of the key heads", scene, whole, &share, play(trial, share, all_at_once));
    }
    if (group > 1) {
        const struct scene share = last_share(trial, scene, DIVIDE_UP(group, 3));
        compare(trial, "a share of a key head's queries", scene, whole, &share,
                play(trial, share, all_at_once));
    }
}

/* As a layer does that uses another's keys. It has no cache, and no table of blocks. */
static void check_queries_alone(struct trial *trial, const struct scene *scene, struct results whole)
{
    const struct piece piece = attended_piece(&scene->shape, 0);
    const uint32_t width = scene->shape.heads.queries * scene->shape.heads.size;
    struct store_kv_args store = scene->store;
    store.heads = (struct head_shape){scene->shape.heads.queries, 0, scene->shape.heads.size};
    store.batch =
        batch_create(trial, (struct sequence_tables){0}, &piece, 1, (struct batch_style){.padded = true});
    float *in = TRIAL_ARRAY(trial, float, (size_t)store.batch.row_count *width);
    for (size_t i = 0; i < piece.count; i++)
        memcpy(in + i * width, scene->qkv + (piece.first + i) * qkv_width(scene->shape.heads),
               width * sizeof *in);
    store.qkv = device_floats(trial, in, (size_t)store.batch.row_count * width);
    const struct grid queries = grid_create(
        trial, (struct grid){trial->backend->operand_type, store.batch.row_count, .width = width}, NULL);
    store.queries = queries.first;
    trial->backend->ops->store_kv(trial->backend, &store);
    expect_same(trial, "queries without keys", grid_read(trial, queries),
                whole.queries + (size_t)piece.first * width, (size_t)piece.count * width);
}

static void check_later_nan(struct trial *trial, const struct scene *scene, struct results whole)
{
    const size_t width = qkv_width(scene->shape.heads);
    for (uint32_t slot = 0; slot < SLOTS; slot++)
        for (size_t i = 0; i < width; i++)
            scene->qkv[place_of(scene, slot, scene->shape.lengths[slot] - 1) * width + i] = NAN;
    compare(trial, "rows before a NaN", scene, whole, scene, play(trial, *scene, all_at_once));
}

/* Any point on the unit circle will do, and this way to one needs no libm. */
static const float *random_rope_cache(struct trial *trial, size_t positions, size_t size)
{
    float *table = TRIAL_ARRAY(trial, float, positions *size);
    for (size_t position = 0; position < positions; position++) {
        for (size_t i = 0; i < size / 2; i++) {
            const float slope = random_float(trial, 3);
            table[position * size + i] = (1 - slope * slope) / (1 + slope * slope);
            table[position * size + size / 2 + i] = 2 * slope / (1 + slope * slope);
        }
    }
    return device_floats(trial, table, positions * size);
}

static const float *random_weight(struct trial *trial, uint32_t size)
{
    return device_floats(trial, random_floats(trial, size, 1), size);
}

static const float *random_sinks(struct trial *trial, uint32_t heads, float centre)
{
    float *sinks = random_floats(trial, heads, 2);
    for (uint32_t i = 0; i < heads; i++) sinks[i] += centre;
    return device_floats(trial, sinks, heads);
}

static struct scene scene_create(struct trial *trial, const struct attention_shape *shape)
{
    const uint32_t positions = shape->lengths[0], size = shape->heads.size;
    device_demand(trial, (struct backend_demand){.rows = SLOTS * positions + PADDING_ROWS,
                                                 .query_heads = shape->heads.queries,
                                                 .head_size = MAX(size, shape->demanded_size),
                                                 .context_tokens = positions + PADDING_POSITIONS});
    struct scene scene = {.shape = *shape, .store.epsilon = 1e-2F};
    scene.tables = tables_create(trial, SLOTS, positions, 1);
    scene.qkv = random_factors(trial, place_of(&scene, SLOTS, 0) * qkv_width(shape->heads), 1);
    scene.store.rotary_size = shape->rotary_size;
    if (shape->rotated || shape->rotary_size)
        scene.store.rope_cache =
            random_rope_cache(trial, positions, shape->rotary_size ? shape->rotary_size : size);
    if (shape->norms & NORM_QUERIES) scene.store.query_norm = random_weight(trial, size);
    if (shape->norms & NORM_KEYS) scene.store.key_norm = random_weight(trial, size);
    scene.store.norms_values = shape->norms & NORM_VALUES;
    if (shape->sink != 0) scene.sinks = random_sinks(trial, shape->heads.queries, shape->sink);
    return scene;
}

/* Heads that are stored as they came are bf16 already, so only their weights are rounded. */
static float bf16_products_error(const struct attention_shape *shape)
{
    return shape->rotated || shape->rotary_size || shape->norms ? 0x1p-6F : 0x1p-9F;
}

static void check_attention(struct trial *trial, const void *shape)
{
    const struct scene scene = scene_create(trial, shape);
    const struct results whole = play(trial, scene, all_at_once);
    struct tolerance tolerance = tolerance_of(trial->backend->operand_type);
    expect_close(trial, "queries", whole.queries, result_count(&scene), tolerance);
    /* A 16-bit back end rounds the probabilities too, and their errors need not cancel as the values do. */
    tolerance.absolute += tolerance.relative / 2;
    if (trial->rounds_factors) tolerance.absolute += bf16_products_error(&scene.shape);
    expect_close(trial, "attention", whole.out, result_count(&scene), tolerance);
    if (!trial->reference) return;
    check_queries_alone(trial, &scene, whole);
    if (scene.shape.played_once) return;
    if (scene.shape.last_is_nan)
        check_later_nan(trial, &scene, whole);
    else
        check_same_bits(trial, &scene, whole);
}

#define ATTENTION(name, size, ...)                                                              \
    {                                                                                           \
        "attention/" name, size, check_attention, &(const struct attention_shape){__VA_ARGS__}, \
    }

const struct kernel_case attention_cases[] = {
    ATTENTION("plain", SIZE_SMALL, {2, 2, 64}, {70, 1, 16}, .attended = 70),
    ATTENTION("grouped", SIZE_SMALL, {9, 3, 64}, {49, 17, 31}, .attended = 49, .rotated = true),
    ATTENTION("normed", SIZE_SMALL, {4, 2, 128}, {67, 33, 2}, .attended = 40, .norms = NORM_BOTH,
              .rotated = true),
    ATTENTION("one-key-head", SIZE_SMALL, {17, 1, 64}, {35, 5, 20}, .attended = 18, .rotated = true),
    ATTENTION("window", SIZE_SMALL, {2, 1, 64}, {150, 21, 40}, .attended = 150, .window = 21,
              .rotated = true),
    ATTENTION("long-window", SIZE_SMALL, {2, 1, 64}, {830, 290, 530}, .attended = 30, .window = 270),
    ATTENTION("first-key", SIZE_SMALL, {2, 1, 64}, {80, 2, 19}, .attended = 80, .first_key = 1),
    ATTENTION("late-first-key", SIZE_SMALL, {2, 2, 64}, {330, 276, 300}, .attended = 60, .first_key = 275),
    ATTENTION("long", SIZE_SMALL, {2, 1, 64}, {1040, 515, 257}, .attended = 26, .rotated = true),
    ATTENTION("later-nan", SIZE_SMALL, {4, 2, 64}, {75, 2, 33}, .attended = 20, .last_is_nan = true),
    ATTENTION("widest-group", SIZE_SMALL, {64, 1, 64}, {21, 2, 7}, .attended = 5, .sink = 2),
    ATTENTION("normed-queries", SIZE_SMALL, {2, 1, 64}, {20, 9, 17}, .attended = 6, .norms = NORM_QUERIES,
              .played_once = true),
    ATTENTION("normed-keys", SIZE_SMALL, {2, 1, 64}, {20, 9, 17}, .attended = 6, .norms = NORM_KEYS,
              .played_once = true),
    ATTENTION("normed-values", SIZE_SMALL, {2, 2, 64}, {20, 9, 17}, .attended = 6, .norms = NORM_VALUES,
              .played_once = true),
    ATTENTION("rotary-2", SIZE_SMALL, {2, 1, 128}, {20, 9, 17}, .attended = 6, .rotary_size = 2,
              .played_once = true),
    ATTENTION("rotary-24", SIZE_SMALL, {2, 1, 128}, {20, 9, 17}, .attended = 6, .rotary_size = 24,
              .norms = NORM_ALL, .played_once = true),
    ATTENTION("rotary-96", SIZE_SMALL, {2, 2, 128}, {20, 9, 17}, .attended = 6, .rotary_size = 96,
              .played_once = true),
    ATTENTION("sinks", SIZE_SMALL, {6, 2, 64}, {40, 1, 17}, .attended = 40, .sink = 3),
    ATTENTION("sinks-long", SIZE_SMALL, {2, 1, 64}, {780, 260, 130}, .attended = 8, .sink = 8),
    ATTENTION("sinks-window", SIZE_SMALL, {2, 1, 64}, {790, 290, 530}, .attended = 24, .window = 270,
              .sink = 7),
    ATTENTION("sinks-short-window", SIZE_SMALL, {2, 1, 64}, {530, 270, 9}, .attended = 24, .window = 8,
              .sink = 5),
    ATTENTION("sinks-far-above", SIZE_SMALL, {2, 1, 64}, {20, 1, 17}, .attended = 6, .sink = 200,
              .played_once = true),
    ATTENTION("sinks-far-below", SIZE_SMALL, {2, 1, 64}, {20, 1, 17}, .attended = 6, .sink = -200,
              .played_once = true),
    ATTENTION("window-1", SIZE_SMALL, {3, 1, 64}, {262, 2, 19}, .attended = 12, .window = 1),
    ATTENTION("window-2", SIZE_SMALL, {1, 1, 64}, {262, 2, 19}, .attended = 12, .window = 2),
    ATTENTION("window-later-nan", SIZE_SMALL, {1, 1, 64}, {258, 36, 19}, .attended = 12, .window = 9,
              .last_is_nan = true),
    ATTENTION("size-16", SIZE_SMALL, {4, 2, 16}, {40, 9, 17}, .attended = 40, .rotated = true),
    ATTENTION("size-32", SIZE_SMALL, {3, 1, 32}, {40, 9, 17}, .attended = 40, .norms = NORM_BOTH),
    ATTENTION("size-80", SIZE_SMALL, {2, 2, 80}, {40, 9, 17}, .attended = 40, .rotated = true),
    ATTENTION("size-96", SIZE_SMALL, {2, 1, 96}, {40, 9, 17}, .attended = 40, .rotated = true),
    ATTENTION("size-256", SIZE_SMALL, {2, 1, 256}, {40, 9, 17}, .attended = 20, .rotated = true),
    ATTENTION("size-512", SIZE_SMALL, {3, 1, 512}, {40, 9, 17}, .attended = 18, .rotary_size = 128,
              .norms = NORM_ALL),
    ATTENTION("size-80-window", SIZE_SMALL, {2, 1, 80}, {280, 9, 140}, .attended = 5, .window = 150,
              .rotary_size = 32, .norms = NORM_ALL, .sink = 4),
    ATTENTION("size-256-window", SIZE_SMALL, {2, 1, 256}, {280, 9, 33}, .attended = 5, .window = 150,
              .norms = NORM_ALL, .sink = 4, .demanded_size = 512),
    ATTENTION("size-512-long", SIZE_SMALL, {2, 1, 512}, {270, 2, 33}, .attended = 3, .sink = 6),
    ATTENTION("prefill", SIZE_MEDIUM, {4, 2, 64}, {290, 100, 65}, .attended = 290, .rotated = true),
    ATTENTION("size-256-rotary-64", SIZE_MEDIUM, {8, 2, 256}, {280, 1, 33}, .attended = 26, .rotary_size = 64,
              .norms = NORM_BOTH),
    ATTENTION("longer", SIZE_MEDIUM, {2, 1, 64}, {4200, 2050, 3}, .attended = 5, .rotated = true),
    ATTENTION("wide-prefill", SIZE_LARGE, {32, 8, 128}, {600, 130, 257}, .attended = 600, .rotated = true),
    ATTENTION("widest-prefill", SIZE_LARGE, {16, 2, 512}, {600, 130, 257}, .attended = 300,
              .rotary_size = 128, .norms = NORM_ALL),
    ATTENTION("longest", SIZE_LARGE, {4, 1, 128}, {33000, 8200, 1}, .attended = 20, .rotated = true),
    {0},
};
