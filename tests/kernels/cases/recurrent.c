/* `convolve` and `delta_rule`, one after the other as in a layer. The stage checks each pass. */
#include <string.h>

#include "common/numbers.h"
#include "tests/kernels/cases/cases.h"
#include "tests/kernels/stage.h"

struct recurrent_shape {
    struct delta_shape heads;
    uint32_t taps, length;
};

static struct stage stage_for(struct trial *trial, const struct recurrent_shape *shape,
                              struct rig_limits limits)
{
    const struct recurrent_layer layer = recurrent_layer_random(trial, shape->heads, shape->taps);
    return stage_create(trial, &layer, shape->length, limits);
}

static struct actor *new_actors(struct trial *trial, uint32_t count)
{
    struct actor *actors = TRIAL_ARRAY(trial, struct actor, count);
    for (uint32_t i = 0; i < count; i++) actors[i].slot = i;
    return actors;
}

static void play_alone(struct stage *stage, struct piece piece)
{
    stage_play(stage, &piece, 1);
}

/* Every pair of cuts. Each first cut has a batch of all the second ones, in the states that the last one
 * left. */
static void check_cuts(struct trial *trial, const void *argument)
{
    const uint32_t length = ((const struct recurrent_shape *)argument)->length, slots = length - 2;
    struct stage stage =
        stage_for(trial, argument, (struct rig_limits){slots, slots, .rows = slots * length});
    struct piece *pieces = TRIAL_ARRAY(trial, struct piece, slots);
    for (uint32_t first = 1; first <= slots; first++) {
        const uint32_t count = length - first - 1;
        struct actor *actors = new_actors(trial, count);
        for (uint32_t part = 0; part < 3; part++) {
            for (uint32_t i = 0; i < count; i++) {
                const uint32_t rows[] = {first, i + 1, count - i};
                pieces[i] = (struct piece){&actors[i], .rows = rows[part]};
            }
            stage_play(&stage, pieces, count);
        }
    }
}

/* Every pair of accepted counts, in passes that follow one another and with a pass without drafts between. */
static void check_drafts(struct trial *trial, const void *argument)
{
    enum { DRAFTS = 3, COUNTS = DRAFTS + 1, SLOTS = COUNTS * COUNTS };
    struct stage stage =
        stage_for(trial, argument, (struct rig_limits){SLOTS, SLOTS, .rows = SLOTS * COUNTS});
    struct actor *actors = new_actors(trial, SLOTS);
    for (uint32_t turn = 0; turn < 5; turn++) {
        struct piece pieces[SLOTS];
        for (uint32_t i = 0; i < SLOTS; i++) {
            const uint32_t drafts = turn == 2 || turn == 4 ? 0 : DRAFTS;
            const uint32_t wrong[] = {i / COUNTS, i % COUNTS, 0, i / COUNTS, 0};
            pieces[i] = (struct piece){&actors[i], 1 + drafts, drafts, .wrong = wrong[turn]};
        }
        stage_play(&stage, pieces, SLOTS);
    }
}

/* Every count of kept steps that a journal can hold, replayed under further drafts. */
static void check_full_journals(struct trial *trial, const void *argument)
{
    enum { SLOTS = JOURNAL_STEPS + 1 };
    struct stage stage = stage_for(trial, argument, (struct rig_limits){SLOTS, SLOTS, .rows = SLOTS * SLOTS});
    struct actor *actors = new_actors(trial, SLOTS);
    struct piece pieces[SLOTS];
    for (uint32_t i = 0; i < SLOTS; i++)
        pieces[i] = (struct piece){&actors[i], SLOTS, JOURNAL_STEPS, .wrong = i};
    stage_play(&stage, pieces, SLOTS);
    for (uint32_t i = 0; i < SLOTS; i++) pieces[i] = (struct piece){&actors[i], 2, .drafts = 1 + i % 2};
    stage_play(&stage, pieces, SLOTS);
}

/* A drafter adds a row to its journal in each pass: first with no state at all, and then after a stored one.
 */
static void check_drafter(struct trial *trial, const void *argument)
{
    struct stage stage = stage_for(trial, argument, (struct rig_limits){1, 1, .rows = 2});
    struct actor actor = {0};
    for (uint32_t drafts = 3; drafts <= JOURNAL_STEPS; drafts += JOURNAL_STEPS - 3) {
        for (uint32_t i = 0; i < drafts; i++) play_alone(&stage, (struct piece){&actor, 1, .holds = true});
        actor.kept--;
        play_alone(&stage, (struct piece){&actor, .rows = 2});
    }
}

/* After every row: of a first pass, of its drafts, of a pass with replays, and of one that stores nothing. */
static void check_snapshots(struct trial *trial, const void *argument)
{
    enum { ROWS = 6, ALL = (1 << ROWS) - 1 };
    struct stage stage = stage_for(trial, argument, (struct rig_limits){1, 1 + ROWS, .rows = ROWS});
    struct actor actor = {0};
    play_alone(&stage, (struct piece){&actor, ROWS, .drafts = 2, .snapshots = ALL});
    play_alone(&stage, (struct piece){&actor, ROWS, .drafts = 3, .wrong = 1, .snapshots = ALL >> 1});
    play_alone(&stage, (struct piece){&actor, ROWS, .holds = true, .snapshots = ALL});
    actor = (struct actor){0};
    play_alone(&stage, (struct piece){&actor, ROWS, .holds = true, .snapshots = ALL});
}

/* One long piece with snapshots around the 32nd row, beside a short one; then its drafts are replayed. */
static void check_prompt(struct trial *trial, const void *argument)
{
    const uint32_t length = ((const struct recurrent_shape *)argument)->length;
    struct stage stage = stage_for(trial, argument, (struct rig_limits){2, 5, .rows = length + 1});
    struct actor *actors = new_actors(trial, 2);
    stage_play(&stage,
               (struct piece[]){{&actors[1], .rows = 1},
                                {&actors[0], length - 1, .drafts = 5, .snapshots = 1 | UINT64_C(3) << 31}},
               2);
    stage_play(&stage, (struct piece[]){{&actors[0], .rows = 1}, {&actors[1], .rows = length - 1}}, 2);
}

enum { MOST_PIECE_ROWS = 6 };

static struct piece random_piece(struct trial *trial, struct actor *actor, uint32_t length)
{
    if (random_below(trial, 5) == 0) return (struct piece){0};
    if (actor->stored + actor->kept + MOST_PIECE_ROWS > length) *actor = (struct actor){.slot = actor->slot};
    struct piece piece = {actor, .rows = 1 + random_below(trial, MOST_PIECE_ROWS)};
    piece.holds = random_below(trial, 4) == 0 && actor->kept + piece.rows <= JOURNAL_STEPS;
    piece.drafts = random_below(trial, piece.rows + 1);
    piece.wrong = random_below(trial, piece.drafts + 1);
    piece.snapshots = (1U << random_below(trial, 2 * piece.rows)) % (1U << (piece.rows - piece.wrong));
    return piece;
}

/* All of that at once, in any order and with padding, as replays of one record. */
static void check_mixed(struct trial *trial, const void *argument)
{
    enum { SLOTS = 5, PASSES = 12 };
    struct stage stage = stage_for(
        trial, argument, (struct rig_limits){SLOTS, 2 * SLOTS, SLOTS * MOST_PIECE_ROWS, .recorded = true});
    struct actor *actors = new_actors(trial, SLOTS);
    for (uint32_t turn = 0; turn < PASSES; turn++) {
        const uint32_t *order = random_permutation(trial, SLOTS), count = SLOTS - turn % 2;
        struct piece pieces[SLOTS];
        for (uint32_t i = 0; i < count; i++) pieces[i] = random_piece(trial, &actors[order[i]], stage.length);
        stage_play(&stage, pieces, count);
    }
}

/* ---- Single passes */

static struct pass run_whole(struct trial *trial, const struct recurrent_layer *layer, const float *inputs,
                             uint32_t length)
{
    struct rig *rig = rig_create(trial, layer, (struct rig_limits){1, 1, .rows = length});
    struct pass pass = rig_pass_begin(rig);
    rig_pass_add(rig, &pass, (struct state_span){.fresh = true, .row_count = length, .settled = length},
                 inputs);
    rig_pass_run(rig, &pass);
    return pass;
}

/* The last of `ranks` equal shares of each of a row's parts, whose widths end with a 0. */
static float *last_share(struct trial *trial, const float *whole, uint32_t rows, const uint32_t *parts,
                         uint32_t ranks)
{
    size_t width = 0;
    for (const uint32_t *part = parts; *part; part++) width += *part / ranks;
    float *share = TRIAL_ARRAY(trial, float, rows *width), *to = share;
    for (uint32_t row = 0; row < rows; row++)
        for (const uint32_t *part = parts; *part; to += *part++ / ranks) {
            whole += *part;
            memcpy(to, whole - *part / ranks, *part / ranks * sizeof(float));
        }
    return share;
}

static void check_shares(struct trial *trial, const void *argument)
{
    const struct recurrent_shape *shape = argument;
    const struct delta_shape all = shape->heads;
    const uint32_t keys = all.key_heads * all.key_size, heads = all.value_heads,
                   values = heads * all.value_size;
    const struct recurrent_layer layer = recurrent_layer_random(trial, all, shape->taps);
    float *inputs = random_floats(trial, (size_t)shape->length * delta_step_width(all), 2);
    const float *out = decode_text(trial, &layer, inputs, shape->length).out;
    for (uint32_t ranks = 1; ranks <= all.key_heads; ranks *= 2) {
        const struct recurrent_layer share = {
            {all.key_heads / ranks, heads / ranks, all.key_size, all.value_size},
            shape->taps,
            last_share(trial, layer.weights, shape->taps, (uint32_t[]){keys, keys, values, 0}, ranks),
            layer.log_rates + heads - heads / ranks,
            layer.rate_biases + heads - heads / ranks};
        const float *own = last_share(trial, inputs, shape->length,
                                      (uint32_t[]){keys, keys, values, heads, heads, 0}, ranks);
        expect_same(trial, "a share", run_whole(trial, &share, own, shape->length).out,
                    last_share(trial, out, shape->length, (uint32_t[]){values, 0}, ranks),
                    (size_t)shape->length * values / ranks);
    }
}

/* Gates that are fully open or shut, rates that forget all or nothing, and keys of zero or near the epsilon.
 */
static void check_extremes(struct trial *trial, const void *argument)
{
    static const float gates[] = {0, -1e30F, 1e30F, -100, 100, -20, 20, -87.5F, 88.5F, 1, -1};
    const struct recurrent_shape *shape = argument;
    const struct recurrent_layer layer = recurrent_layer_random(trial, shape->heads, shape->taps);
    const size_t width = delta_step_width(shape->heads), channels = delta_channels(shape->heads);
    layer.log_rates[0] = 4;
    layer.log_rates[1] = -100;
    float *inputs = random_floats(trial, shape->length * width, 2);
    for (size_t row = 0; row < shape->length; row++) {
        const float scale = row < 2 ? 0 : row < 8 ? 1e-3F : 1;
        for (size_t i = 0; i < width; i++)
            inputs[row * width + i] =
                i < channels ? inputs[row * width + i] * scale : gates[random_below(trial, COUNT_OF(gates))];
    }
    const float *out = decode_text(trial, &layer, inputs, shape->length).out;
    expect_same(trial, "in one pass", run_whole(trial, &layer, inputs, shape->length).out, out,
                (size_t)shape->length * shape->heads.value_heads * shape->heads.value_size);
}

#define RECURRENT(name, size, key_heads, value_heads, key_size, value_size, taps, length)                  \
    {                                                                                                      \
        "recurrent/" #name "/" #key_heads "x" #key_size "-" #value_heads "x" #value_size, size,            \
            check_##name,                                                                                  \
            &(const struct recurrent_shape){{key_heads, value_heads, key_size, value_size}, taps, length}, \
    }

const struct kernel_case recurrent_cases[] = {
    RECURRENT(cuts, SIZE_SMALL, 1, 2, 8, 6, 4, 8),
    RECURRENT(drafts, SIZE_SMALL, 1, 1, 16, 16, 4, 14),
    RECURRENT(full_journals, SIZE_SMALL, 1, 1, 6, 10, 3, 18),
    RECURRENT(drafter, SIZE_SMALL, 1, 2, 12, 20, 4, 20),
    RECURRENT(snapshots, SIZE_SMALL, 1, 1, 34, 82, 8, 17),
    RECURRENT(prompt, SIZE_SMALL, 1, 1, 128, 128, 4, 35),
    RECURRENT(mixed, SIZE_SMALL, 2, 2, 2, 2, 2, 20),
    RECURRENT(mixed, SIZE_SMALL, 1, 3, 24, 18, 5, 20),
    RECURRENT(shares, SIZE_SMALL, 4, 8, 10, 22, 4, 6),
    RECURRENT(extremes, SIZE_SMALL, 1, 4, 16, 8, 4, 24),
    RECURRENT(cuts, SIZE_MEDIUM, 2, 4, 32, 32, 4, 12),
    RECURRENT(mixed, SIZE_MEDIUM, 2, 4, 70, 150, 4, 20),
    RECURRENT(prompt, SIZE_MEDIUM, 1, 2, 256, 200, 4, 34),
    RECURRENT(prompt, SIZE_MEDIUM, 2, 6, 20, 64, 4, 200),
    RECURRENT(shares, SIZE_MEDIUM, 16, 16, 128, 128, 4, 5),
    RECURRENT(prompt, SIZE_LARGE, 16, 32, 128, 128, 4, 70),
    {0},
};
