#include "tests/kernels/stage.h"

#include "common/check.h"
#include "kernels/math/recurrence.h"

static void copy_floats(float *to, const float *from, size_t count)
{
    memcpy(to, from, count * sizeof(float));
}

struct decoded_text decode_text(struct trial *trial, const struct recurrent_layer *layer, float *inputs,
                                uint32_t length)
{
    struct rig *rig = rig_create(trial, layer, (struct rig_limits){.slots = 1, .states = 1, .rows = 1});
    const size_t width = rig->width, out_width = rig->out_width;
    struct decoded_text text = {
        inputs,
        TRIAL_ARRAY(trial, float, length *width),
        TRIAL_ARRAY(trial, float, length *out_width),
        {TRIAL_ARRAY(trial, const float *, length), TRIAL_ARRAY(trial, const float *, length)}};
    for (size_t i = 0; i < length; i++) {
        struct pass pass = rig_pass_begin(rig);
        rig_pass_add(rig, &pass, (struct state_span){.fresh = i == 0, .row_count = 1, .settled = 1},
                     inputs + i * width);
        rig_pass_run(rig, &pass);
        copy_floats(text.steps + i * width, pass.steps, width);
        copy_floats(text.out + i * out_width, pass.out, out_width);
        for (enum pool_kind kind = 0; kind < POOL_JOURNALS; kind++)
            text.states[kind][i] = device_read(trial, rig->pools[kind].memory.first,
                                               rig->pools[kind].item_floats * sizeof(float));
    }
    expect_close(trial, "steps", text.steps, length * width, (struct tolerance){1e-6F, 1e-6F});
    expect_close(trial, "outputs", text.out, length * out_width, (struct tolerance){1e-6F, 1e-5F});
    expect_words(trial, "the window", (const uint32_t *)text.states[POOL_WINDOWS][length - 1],
                 rig->pools[POOL_WINDOWS].item_floats);
    return text;
}

struct stage stage_create(struct trial *trial, const struct recurrent_layer *layer, uint32_t length,
                          struct rig_limits limits)
{
    struct stage stage = {.rig = rig_create(trial, layer, limits), .length = length};
    stage.states = random_permutation(trial, limits.states);
    for (uint32_t i = 0; i < STAGE_TEXTS; i++)
        stage.texts[i] =
            decode_text(trial, layer, random_floats(trial, (size_t)length * stage.rig->width, 2), length);
    for (enum pool_kind kind = 0; kind < POOL_KINDS; kind++)
        stage.expected[kind] = poisoned_floats(trial, stage.rig->pools[kind].floats);
    return stage;
}

static const struct decoded_text *text_of(const struct stage *stage, const struct actor *actor)
{
    return &stage->texts[actor->slot % STAGE_TEXTS];
}

static float *expected_item(const struct stage *stage, enum pool_kind kind, uint32_t index)
{
    return stage->expected[kind] + index * stage->rig->pools[kind].memory.stride;
}

static void expect_state(struct stage *stage, const struct actor *actor, uint32_t state, uint32_t steps)
{
    for (enum pool_kind kind = 0; kind < POOL_JOURNALS; kind++)
        copy_floats(expected_item(stage, kind, state),
                    text_of(stage, actor)->states[kind][actor->stored + steps - 1],
                    stage->rig->pools[kind].item_floats);
}

static const float *inputs_of(const struct stage *stage, const struct piece *piece)
{
    const size_t width = stage->rig->width, first = piece->actor->stored + piece->actor->kept;
    CHECK(first + piece->rows - piece->wrong <= stage->length);
    float *inputs = random_floats(stage->rig->trial, piece->rows * width, 2);
    copy_floats(inputs, text_of(stage, piece->actor)->inputs + first * width,
                (piece->rows - piece->wrong) * width);
    return inputs;
}

/* Also changes the expected pools to what the piece must leave. */
static void add_piece(struct stage *stage, struct pass *pass, const struct piece *piece)
{
    const struct actor *actor = piece->actor;
    const struct rig *rig = stage->rig;
    const float *inputs = inputs_of(stage, piece);
    const struct state_span span = rig_pass_add(
        rig, pass,
        (struct state_span){.slot = actor->slot,
                            .state = stage->states[actor->slot],
                            .fresh = actor->stored == 0,
                            .row_count = piece->rows,
                            .replayed = actor->kept,
                            .settled = piece->holds ? 0 : actor->kept + piece->rows - piece->drafts},
        inputs);
    if (span.settled) expect_state(stage, actor, span.state, span.settled);
    for (size_t row = 0, step = span.replayed; row < piece->rows; row++, step++) {
        if (step >= span.settled)
            copy_floats(expected_item(stage, POOL_JOURNALS, span.slot) + (step - span.settled) * rig->width,
                        inputs + row * rig->width, rig->width);
        if (row >= 64 || !(piece->snapshots >> row & 1)) continue;
        const uint32_t state =
            stage->states[rig->limits.slots + stage->snapshots++ % (rig->limits.states - rig->limits.slots)];
        pass->snapshots[span.first_row + row] = state;
        expect_state(stage, actor, state, (uint32_t)step + 1);
    }
}

/* Compares what the text tells of a piece's results, and poisons all of them, so that only strays are left.
 */
static void take_results(struct trial *trial, const char *what, float *results, const float *expected,
                         size_t width, uint32_t rows, uint32_t wrong)
{
    expect_same(trial, what, results, expected, (rows - wrong) * width);
    copy_floats(results, poisoned_floats(trial, rows * width), rows * width);
}

static void finish_piece(const struct stage *stage, const struct pass *pass, const struct piece *piece,
                         const struct state_span *span)
{
    struct actor *actor = piece->actor;
    const struct decoded_text *text = text_of(stage, actor);
    const size_t width = stage->rig->width, out_width = stage->rig->out_width;
    take_results(stage->rig->trial, "steps", pass->steps + span->first_step * width,
                 text->steps + actor->stored * width, width, span_steps(span), piece->wrong);
    take_results(stage->rig->trial, "outputs", pass->out + span->first_row * out_width,
                 text->out + (actor->stored + actor->kept) * out_width, out_width, piece->rows, piece->wrong);
    actor->stored += span->settled;
    actor->kept = span_steps(span) - span->settled - piece->wrong;
}

static void expect_poison(struct trial *trial, const char *what, const float *floats, size_t count)
{
    expect_same(trial, what, floats, poisoned_floats(trial, count), count);
}

void stage_play(struct stage *stage, const struct piece *pieces, uint32_t count)
{
    static const char *const names[POOL_KINDS] = {"windows", "matrices", "journals"};
    struct rig *rig = stage->rig;
    struct pass pass = rig_pass_begin(rig);
    for (uint32_t i = 0; i < count; i++) {
        if (pieces[i].actor)
            add_piece(stage, &pass, &pieces[i]);
        else
            rig_pass_pad(&pass);
    }
    rig_pass_run(rig, &pass);
    for (uint32_t i = 0; i < count; i++)
        if (pieces[i].actor) finish_piece(stage, &pass, &pieces[i], &pass.spans[i]);
    expect_poison(rig->trial, "steps of no span", pass.steps, (size_t)rig->most_steps * rig->width);
    expect_poison(rig->trial, "outputs of no span", pass.out, (size_t)rig->limits.rows * rig->out_width);
    for (enum pool_kind kind = 0; kind < POOL_KINDS; kind++) {
        const struct state_pool *pool = &rig->pools[kind];
        expect_same(rig->trial, names[kind],
                    device_read(rig->trial, pool->memory.first, pool->floats * sizeof(float)),
                    stage->expected[kind], pool->floats);
    }
}
