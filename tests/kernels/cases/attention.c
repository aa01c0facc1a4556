/* store_kv and attention, which are tested together because the cache's layout is the back end's own. */
#include <math.h>
#include <string.h>

#include "common/numbers.h"
#include "tests/kernels/batches.h"
#include "tests/kernels/cases/cases.h"

enum { SLOTS = 3, MARGIN = 64, BLOCK_ALIGNMENT_BYTES = 256 };

struct attention_shape {
    struct head_shape heads;
    uint32_t lengths[SLOTS]; /* The first is the greatest. */
    uint32_t attended;       /* Only this many of a sequence's last positions attend. */
    uint32_t window, first_key;
    bool normed, rotated;
    bool last_is_nan; /* As a rejected draft token's activations may be. */
};

/* Arrays here are [SLOTS, lengths[0], ...]. */
struct scene {
    struct attention_shape shape;
    float *qkv;
    struct store_kv_args store; /* All but the batch's own. */
    struct sequence_tables tables;
};

struct results {
    float *queries, *out;
};

/* How a scene is cut into batches. */
struct schedule {
    uint32_t chunk; /* The most rows that a batch takes from one sequence. */
    bool alone;     /* One sequence a batch. */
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
    return (struct kv_layer){device_output(trial, NULL, stride_bytes * SLOTS * scene->tables.block_stride),
                             stride_bytes};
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
        .scale = 6 / sqrtf((float)heads.size), /* Sharp enough that a single key can matter. */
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

/* The share of the rank that holds the last key head. */
static struct scene last_share(struct trial *trial, const struct scene *scene)
{
    const struct head_shape all = scene->shape.heads, heads = {all.queries / all.keys, 1, all.size};
    const size_t head_bytes = all.size * sizeof(float), places = place_of(scene, SLOTS, 0);
    struct scene share = *scene;
    share.shape.heads = heads;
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
    const struct schedule chunks = {.chunk = 23, .style = {.ragged_runs = true, .padded = true}};
    compare(trial, "ragged chunks", scene, whole, scene, play(trial, *scene, chunks));

    struct scene ending = *scene;
    ending.shape.attended = MIN(3, scene->shape.attended);
    compare(trial, "single rows", scene, whole, &ending,
            play(trial, ending, (struct schedule){.chunk = 1, .alone = true}));
    compare(trial, "a decode step", scene, whole, &ending,
            play(trial, ending, (struct schedule){.chunk = 1, .style.padded = true}));

    const struct scene share = last_share(trial, scene);
    compare(trial, "a share of the heads", scene, whole, &share, play(trial, share, all_at_once));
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

static struct scene scene_create(struct trial *trial, const struct attention_shape *shape)
{
    const uint32_t positions = shape->lengths[0], size = shape->heads.size;
    device_reserve(trial, (struct backend_demand){.rows = SLOTS * positions + PADDING_ROWS,
                                                  .query_heads = shape->heads.queries,
                                                  .head_size = size,
                                                  .context_tokens = positions + PADDING_POSITIONS});
    struct scene scene = {.shape = *shape, .store.epsilon = 1e-2F};
    scene.tables = tables_create(trial, SLOTS, positions, 1);
    scene.qkv = random_floats(trial, place_of(&scene, SLOTS, 0) * qkv_width(shape->heads), 1);
    if (shape->rotated) scene.store.rope_cache = random_rope_cache(trial, positions, size);
    if (shape->normed) {
        scene.store.query_norm = device_floats(trial, random_floats(trial, size, 1), size);
        scene.store.key_norm = device_floats(trial, random_floats(trial, size, 1), size);
    }
    return scene;
}

static void check_attention(struct trial *trial, const void *shape)
{
    const struct scene scene = scene_create(trial, shape);
    const struct results whole = play(trial, scene, all_at_once);
    struct tolerance tolerance = tolerance_of(trial->backend->operand_type);
    expect_close(trial, "queries", whole.queries, result_count(&scene), tolerance);
    /* A 16-bit back end rounds the probabilities too, and their errors need not cancel as the values do. */
    tolerance.absolute += tolerance.relative / 2;
    expect_close(trial, "attention", whole.out, result_count(&scene), tolerance);
    if (!trial->reference) return;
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
    ATTENTION("normed", SIZE_SMALL, {4, 2, 128}, {67, 33, 2}, .attended = 40, .normed = true,
              .rotated = true),
    ATTENTION("one-key-head", SIZE_SMALL, {17, 1, 64}, {35, 5, 20}, .attended = 18, .rotated = true),
    ATTENTION("window", SIZE_SMALL, {2, 1, 64}, {150, 21, 40}, .attended = 150, .window = 21,
              .rotated = true),
    ATTENTION("long-window", SIZE_SMALL, {2, 1, 64}, {830, 290, 530}, .attended = 30, .window = 270),
    ATTENTION("first-key", SIZE_SMALL, {2, 1, 64}, {80, 2, 19}, .attended = 80, .first_key = 1),
    ATTENTION("late-first-key", SIZE_SMALL, {2, 2, 64}, {330, 276, 300}, .attended = 60, .first_key = 275),
    ATTENTION("long", SIZE_SMALL, {2, 1, 64}, {1040, 515, 257}, .attended = 26, .rotated = true),
    ATTENTION("later-nan", SIZE_SMALL, {4, 2, 64}, {75, 2, 33}, .attended = 20, .last_is_nan = true),
    ATTENTION("size-16", SIZE_SMALL, {4, 2, 16}, {40, 9, 17}, .attended = 40, .rotated = true),
    ATTENTION("size-32", SIZE_SMALL, {3, 1, 32}, {40, 9, 17}, .attended = 40, .normed = true),
    ATTENTION("size-80", SIZE_SMALL, {2, 2, 80}, {40, 9, 17}, .attended = 40, .rotated = true),
    ATTENTION("size-96", SIZE_SMALL, {2, 1, 96}, {40, 9, 17}, .attended = 40, .rotated = true),
    ATTENTION("size-256", SIZE_SMALL, {2, 1, 256}, {40, 9, 17}, .attended = 20, .rotated = true),
    ATTENTION("prefill", SIZE_MEDIUM, {4, 2, 64}, {290, 100, 65}, .attended = 290, .rotated = true),
    ATTENTION("longer", SIZE_MEDIUM, {2, 1, 64}, {4200, 2050, 3}, .attended = 5, .rotated = true),
    ATTENTION("wide-prefill", SIZE_LARGE, {32, 8, 128}, {600, 130, 257}, .attended = 600, .rotated = true),
    ATTENTION("longest", SIZE_LARGE, {4, 1, 128}, {33000, 8200, 1}, .attended = 20, .rotated = true),
    {0},
};
