/* The gated delta rule. Keys and queries are used as they come, and their scales go onto the sums. A step
 * does this to each column s of a matrix, where a dot product is one chain of fused multiply-adds from 0:
 *
 *     change = fma(key . s, -(decay * key_scale), value) * (sigmoid(b) * key_scale)
 *     s[i] = fma(s[i], decay, key[i] * change)
 *     out = (query . s) * query_scale
 *
 * One pass over a tile of columns does a step's last two lines, and the next step's `key . s`. */
#include "kernels/cpu/delta_layout.h"
#include "kernels/cpu/kv_layout.h"
#include "kernels/cpu/ops/ops.h"
#include "kernels/cpu/vector.h"
#include "kernels/math/recurrence.h"

enum {
    /* A column takes three registers. Four strips of 128 rows are as much as a first-level cache holds. */
    TILE_STRIPS = MIN(SUM_PARTS / 3 / PARTS, 4),
    RUN_STEPS = 32, /* That one tile goes through before the next has its turn. */
    FETCH_ROWS = 2,
    TASK_STRIPS = 8,
    DRAFT_FLOATS = TASK_STRIPS * MAX_HEAD_SIZE * STRIP_COLUMNS,
};

_Static_assert((int)STRIP_COLUMNS == (int)LANES, "a row of a strip is one vector");

struct job {
    const struct delta_rule_args *args;
    float *drafts; /* [threads, DRAFT_FLOATS] */
    uint32_t task_strips, head_tasks;
};

/* Some strips of one value head, in one span. */
struct task {
    const struct delta_rule_args *args;
    const struct state_span *span;
    uint32_t head, strips;
    uint32_t first_value,
        columns;   /* Its first column among those of all heads, and from there to its head's end. */
    size_t offset; /* Of the first strip in a state. */
    float *draft;  /* Where the strips go on after the settled steps. */
};

struct step {
    const float *query, *key, *value; /* The last from the task's first column. */
    float decay, recall_factor, change_factor, query_scale;
};

/* ---- What all columns of a step share */

INLINE float sum_of_squares(const float *in, uint32_t count)
{
    struct floats squares = floats_splat(0);
    for (uint32_t i = 0; i < count; i += LANES) {
        const struct floats x = floats_load_first(in + i, count - i, 0);
        squares = floats_fma(x, x, squares);
    }
    return floats_sum(squares);
}

static struct step prepare_step(const struct task *task, uint32_t index)
{
    const struct delta_rule_args *args = task->args;
    const struct delta_shape shape = args->shape;
    const size_t head = task->head, keys = (size_t)shape.key_heads * shape.key_size;
    const float *row = args->steps + (size_t)(task->span->first_step + index) * delta_step_width(shape);
    const float *query = row + head / (shape.value_heads / shape.key_heads) * shape.key_size;
    const float *b = row + delta_channels(shape) + head, *a = b + shape.value_heads;
    const float decay = delta_decay(args->log_rates[head], args->rate_biases[head], *a);
    const float key_scale = delta_key_scale(sum_of_squares(query + keys, shape.key_size));
    return (struct step){
        .query = query,
        .key = query + keys,
        .value = row + 2 * keys + task->first_value,
        .decay = decay,
        .recall_factor = -(decay * key_scale),
        .change_factor = math_sigmoid(*b) * key_scale,
        .query_scale = delta_query_scale(sum_of_squares(query, shape.key_size), shape.key_size),
    };
}

/* ---- Tiles */

struct tile_sums {
    struct floats strip[TILE_STRIPS];
};

INLINE struct tile_sums recall(const float *tile, const float *key, size_t rows, int strips)
{
    struct tile_sums sums = {0};
    for (size_t i = 0; i < rows; i++)
        FOR_UNROLLED(s, strips)
            sums.strip[s] =
                floats_fma(floats_load(tile + (s * rows + i) * LANES), floats_splat(key[i]), sums.strip[s]);
    return sums;
}

/* Returns `query . s`, and gives `next_key . s` in `recalled`. `to` may equal `from`. */
INLINE struct tile_sums advance(float *to, const float *from, struct step step, struct tile_sums changes,
                                const float *next_key, struct tile_sums *recalled, size_t rows, int strips)
{
    struct tile_sums outs = {0}, next = {0};
    for (size_t i = 0; i < rows; i++) {
        const struct floats key = floats_splat(step.key[i]), query = floats_splat(step.query[i]),
                            later = floats_splat(next_key[i]);
        FOR_UNROLLED(s, strips) {
            const size_t at = (s * rows + i) * LANES;
            const struct floats row = floats_fma(floats_load(from + at), floats_splat(step.decay),
                                                 floats_multiply(changes.strip[s], key));
            floats_store(to + at, row);
            outs.strip[s] = floats_fma(row, query, outs.strip[s]);
            next.strip[s] = floats_fma(row, later, next.strip[s]);
        }
    }
    *recalled = next;
    return outs;
}

/* Where the task's strips are after so many steps. */
static float *strips_after(const struct task *task, uint32_t steps)
{
    const struct state_span *span = task->span;
    const bool in_state = steps == 0 ? span->settled || !span->fresh : steps <= span->settled;
    return in_state ? state_at(task->args->matrices, span->state) + task->offset : task->draft;
}

/* Steps lie too far apart for the hardware to foresee. */
INLINE void fetch_next_run(const struct task *task, const struct step *step, uint32_t strip, int strips)
{
    const size_t ahead = (size_t)RUN_STEPS * delta_step_width(task->args->shape);
    FOR_UNROLLED(s, strips) __builtin_prefetch(step->value + ahead + (strip + s) * LANES, 0, 2);
    for (size_t i = 0; strip == 0 && i < task->args->shape.key_size; i += LANES) {
        __builtin_prefetch(step->query + ahead + i, 0, 2);
        __builtin_prefetch(step->key + ahead + i, 0, 2);
    }
}

INLINE struct tile_sums changes_of(const struct task *task, const struct step *step,
                                   struct tile_sums recalled, uint32_t strip, int strips)
{
    struct tile_sums changes = {0};
    FOR_UNROLLED(s, strips) {
        const uint32_t column = (strip + s) * LANES;
        const struct floats value = floats_load_first(step->value + column, task->columns - column, 0);
        changes.strip[s] = floats_scale(
            floats_fma(recalled.strip[s], floats_splat(step->recall_factor), value), step->change_factor);
    }
    return changes;
}

/* Of the span's row `row`. It fetches a later one, since a store that missed would hold up a whole step's. */
INLINE void write_results(const struct task *task, uint32_t row, struct tile_sums outs, float scale,
                          uint32_t strip, int strips)
{
    const struct delta_shape shape = task->args->shape;
    const size_t width = (size_t)shape.value_heads * shape.value_size;
    const size_t ahead = MIN(FETCH_ROWS, task->span->row_count - 1 - row) * width;
    float *out = task->args->out + (task->span->first_row + row) * width + task->first_value;
    FOR_UNROLLED(s, strips) {
        const uint32_t column = (strip + s) * LANES;
        floats_store_first(out + column, task->columns - column, floats_scale(outs.strip[s], scale));
        __builtin_prefetch(out + ahead + column);
    }
}

/* Takes `strips` from the task's strip `strip` through `count` steps from the span's step `first`. */
INLINE void run_tile(const struct task *task, const struct step *steps, uint32_t first, uint32_t count,
                     uint32_t strip, int strips)
{
    const struct delta_rule_args *args = task->args;
    const struct state_span *span = task->span;
    const size_t rows = args->shape.key_size, at = strip * rows * LANES;
    struct tile_sums recalled = recall(strips_after(task, first) + at, steps[0].key, rows, strips);
    for (uint32_t i = 0, index = first; i < count; i++, index++) {
        if (index + RUN_STEPS < span_steps(span)) fetch_next_run(task, &steps[i], strip, strips);
        const struct tile_sums changes = changes_of(task, &steps[i], recalled, strip, strips);
        float *tile = strips_after(task, index + 1) + at;
        const struct tile_sums outs = advance(tile, strips_after(task, index) + at, steps[i], changes,
                                              steps[MIN(i + 1, count - 1)].key, &recalled, rows, strips);
        if (index >= span->replayed)
            write_results(task, index - span->replayed, outs, steps[i].query_scale, strip, strips);
        const uint32_t snapshot = span_snapshot(span, args->batch.snapshots, index);
        if (snapshot != STATE_NONE)
            memcpy(state_at(args->matrices, snapshot) + task->offset + at, tile,
                   strips * rows * LANES * sizeof(float));
    }
}

/* ---- Tasks */

static void run_steps(const struct task *task, uint32_t first, uint32_t count)
{
    struct step steps[RUN_STEPS];
    for (uint32_t i = 0; i < count; i++) steps[i] = prepare_step(task, first + i);
    uint32_t strip = 0;
    for (; strip + TILE_STRIPS <= task->strips; strip += TILE_STRIPS)
        run_tile(task, steps, first, count, strip, TILE_STRIPS);
    for (; strip < task->strips; strip++) run_tile(task, steps, first, count, strip, 1);
}

/* Spans vary fastest, so that each thread's stretch of tasks has its share of a long one. */
static struct task task_at(const struct job *job, uint32_t index, uint32_t thread)
{
    const struct delta_rule_args *args = job->args;
    const uint32_t part = index / args->batch.span_count, head = part / job->head_tasks;
    const uint32_t first_strip = part % job->head_tasks * job->task_strips;
    return (struct task){
        .args = args,
        .span = &args->batch.spans[index % args->batch.span_count],
        .head = head,
        .strips = MIN(job->task_strips, delta_strips(args->shape) - first_strip),
        .first_value = head * args->shape.value_size + first_strip * LANES,
        .columns = args->shape.value_size - first_strip * LANES,
        .offset = head * delta_head_floats(args->shape) + first_strip * delta_strip_floats(args->shape),
        .draft = job->drafts + (size_t)thread * DRAFT_FLOATS,
    };
}

static void delta_task(const void *job, uint32_t index, uint32_t thread)
{
    const struct task task = task_at(job, index, thread);
    if (task.span->slot == SLOT_NONE) return;
    if (task.span->fresh)
        memset(strips_after(&task, 0), 0, task.strips * delta_strip_floats(task.args->shape) * sizeof(float));
    const uint32_t steps = span_steps(task.span);
    for (uint32_t first = 0; first < steps; first += RUN_STEPS)
        run_steps(&task, first, MIN(steps - first, RUN_STEPS));
}

size_t ISA(cpu_delta_rule_scratch_bytes)(uint32_t threads)
{
    return (size_t)threads * DRAFT_FLOATS * sizeof(float);
}

void ISA(cpu_delta_rule)(const struct cpu_context *cpu, const struct delta_rule_args *args)
{
    /* Each task of a head prepares the same steps, so a head is divided only to keep threads busy. */
    const bool few_heads = args->shape.value_heads < 2 * pool_threads(cpu->pool);
    const uint32_t task_strips = few_heads ? TILE_STRIPS : TASK_STRIPS;
    const struct job job = {args, cpu->scratch, task_strips,
                            DIVIDE_UP(delta_strips(args->shape), task_strips)};
    pool_run(cpu->pool, args->shape.value_heads * job.head_tasks * args->batch.span_count, delta_task, &job);
}
