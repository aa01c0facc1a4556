/* The suite must notice faults. Each is planted in a wrapper around the CPU back end. */
#include "common/memory.h"
#include "common/numbers.h"
#include "kernels/cpu/cpu.h"
#include "kernels/math/codes.h"
#include "tests/kernels/conformance.h"
#include "tests/unit/unit.h"

static const struct backend_ops *sound;

static void flip_last_bit(void *number)
{
    *(uint32_t *)number ^= 1;
}

static void matmul_by_row_count(struct backend *backend, const struct matmul_args *args)
{
    sound->matmul(backend, args);
    if (args->rows == 5) flip_last_bit(args->out);
}

static void matmul_before_its_columns(struct backend *backend, const struct matmul_args *args)
{
    sound->matmul(backend, args);
    ((float *)args->out)[-1] = 0;
}

static void matmul_with_nan(struct backend *backend, const struct matmul_args *args)
{
    sound->matmul(backend, args);
    *(float *)args->out = NAN;
}

static struct matrix_shape latest_shape;

static struct matrix *create_and_remember(struct backend *backend, const struct matrix_shape *shape,
                                          struct error *err)
{
    latest_shape = *shape;
    return sound->matrix_create(backend, shape, err);
}

/* Changes a byte of the first record that a matrix is given. */
static void fill_with_flip(struct backend *backend, struct matrix *matrix, uint32_t first, uint32_t count,
                           const void *records, size_t offset)
{
    uint8_t *changed = memory_duplicate(records, count * matrix_output_bytes(&latest_shape));
    changed[offset] ^= first == 0;
    sound->matrix_fill(backend, matrix, 0, first, count, changed);
    free(changed);
}

static void fill_with_a_wrong_zero(struct backend *backend, struct matrix *matrix, uint32_t expert,
                                   uint32_t first, uint32_t count, const void *records)
{
    (void)expert;
    fill_with_flip(backend, matrix, first, count, records,
                   record_layout_for(&latest_shape.coding, latest_shape.inputs).zeros_offset);
}

static void fill_with_a_scale_one_bit_off(struct backend *backend, struct matrix *matrix, uint32_t expert,
                                          uint32_t first, uint32_t count, const void *records)
{
    (void)expert;
    fill_with_flip(backend, matrix, first, count, records, 0);
}

static struct matrix *create_with_four_bits(struct backend *backend, const struct matrix_shape *shape,
                                            struct error *err)
{
    struct matrix_shape changed = *shape;
    changed.format = MATRIX_INT4;
    return sound->matrix_create(backend, &changed, err);
}

static void reorder_all_alike(struct backend *backend, struct matrix *matrix, uint32_t expert,
                              const uint32_t *order)
{
    for (uint32_t i = expert; i < MAX(latest_shape.experts, 1); i++)
        sound->matrix_reorder(backend, matrix, i, order);
}

static void norm_without_factor(struct backend *backend, const struct norm_args *args)
{
    struct norm_args changed = *args;
    changed.in_factor = 1;
    sound->norm(backend, &changed);
}

static void route_across_groups(struct backend *backend, const struct route_args *args)
{
    struct route_args changed = *args;
    changed.routing.groups = 0;
    sound->route(backend, &changed);
}

static void route_out_of_order(struct backend *backend, const struct route_args *args)
{
    sound->route(backend, args);
    uint32_t *numbers = args->picks.by_expert, first = numbers[0];
    numbers[0] = numbers[1];
    numbers[1] = first;
}

static void grouped_by_company(struct backend *backend, const struct grouped_matmul_args *args)
{
    sound->grouped_matmul(backend, args);
    if (args->picks.rows == 5) flip_last_bit(args->out);
}

static void grouped_into_padding(struct backend *backend, const struct grouped_matmul_args *args)
{
    sound->grouped_matmul(backend, args);
    for (size_t i = 0; i < (size_t)args->picks.rows * args->picks.top_k; i++)
        if (args->picks.experts[i] == EXPERT_NONE) ((float *)args->out)[i * args->out_stride] = 0;
}

static void combine_in_another_order(struct backend *backend, const struct combine_args *args)
{
    sound->combine(backend, args);
    flip_last_bit(args->out + 1);
}

static void lora_by_company(struct backend *backend, const struct lora_args *args)
{
    sound->lora(backend, args);
    if (args->rows == 3) flip_last_bit(args->sums);
}

static void lora_that_adds_zero(struct backend *backend, const struct lora_args *args)
{
    sound->lora(backend, args);
    for (size_t row = 0; row < args->rows; row++) args->sums[row * args->sums_stride] += 0.0F;
}

static void attention_one_key_short(struct backend *backend, const struct attention_args *args)
{
    struct attention_args changed = *args;
    changed.window--;
    sound->attention(backend, &changed);
}

static void attention_over_stale_keys(struct backend *backend, const struct attention_args *args)
{
    struct attention_args changed = *args;
    changed.first_key = 0;
    sound->attention(backend, &changed);
}

static void attention_by_position_limit(struct backend *backend, const struct attention_args *args)
{
    sound->attention(backend, args);
    if (args->batch.position_limit > 512) flip_last_bit(args->out);
}

enum { MOST_SPANS = 16 };

static struct state_batch with_spans_changed(struct state_batch batch, void (*change)(struct state_span *))
{
    static struct state_span spans[MOST_SPANS];
    ck_assert_uint_le(batch.span_count, MOST_SPANS);
    memcpy(spans, batch.spans, batch.span_count * sizeof *spans);
    for (uint32_t i = 0; i < batch.span_count; i++) change(&spans[i]);
    batch.spans = spans;
    return batch;
}

static void forget_the_past(struct state_span *span)
{
    span->fresh |= span->row_count > 1;
}

static void settle_the_drafts(struct state_span *span)
{
    span->settled = span->replayed + span->row_count;
}

static void convolve_without_history(struct backend *backend, const struct convolve_args *args)
{
    struct convolve_args changed = *args;
    changed.batch = with_spans_changed(args->batch, forget_the_past);
    sound->convolve(backend, &changed);
}

static void delta_rule_that_keeps_drafts(struct backend *backend, const struct delta_rule_args *args)
{
    struct delta_rule_args changed = *args;
    changed.batch = with_spans_changed(args->batch, settle_the_drafts);
    sound->delta_rule(backend, &changed);
}

static void delta_rule_with_a_snapshot_one_bit_off(struct backend *backend,
                                                   const struct delta_rule_args *args)
{
    sound->delta_rule(backend, args);
    const uint32_t state = args->batch.snapshots[args->batch.row_count - 1];
    if (state != STATE_NONE) flip_last_bit(args->matrices.first + state * args->matrices.stride);
}

static void delta_rule_by_head_count(struct backend *backend, const struct delta_rule_args *args)
{
    sound->delta_rule(backend, args);
    if (args->shape.key_heads == 1) flip_last_bit(args->out);
}

static void sample_by_task(struct backend *backend, const struct sample_args *args)
{
    sound->sample(backend, args);
    for (const struct sample_row *row = args->rows; row < args->rows + args->row_count; row++) {
        struct report_row *report = (struct report_row *)(args->reports + row->report_first);
        if (row->task == SAMPLE_KNOWN && report->entropy > 0) flip_last_bit(&report->entropy);
    }
}

static void sample_into_its_logits(struct backend *backend, const struct sample_args *args)
{
    sound->sample(backend, args);
    flip_last_bit((float *)args->logits);
}

/* Only the fields of `ops` that are set replace the sound ones. */
static const struct fault {
    const char *case_prefix;
    struct backend_ops ops;
} faults[] = {
    {"matmul/store/19", {.matmul = matmul_by_row_count}},
    {"matmul/store/19", {.matmul = matmul_before_its_columns}},
    {"matmul/store/1x", {.matmul = matmul_with_nan}},
    {"quantized/matmul/int8-zeros", {.matrix_fill = fill_with_a_wrong_zero}},
    {"quantized/matmul/fp8/18", {.matrix_fill = fill_with_a_scale_one_bit_off}},
    {"quantized/matmul/to-int8/10", {.matrix_create = create_with_four_bits}},
    {"quantized/matmul/int8/18", {.matmul = matmul_by_row_count}},
    {"quantized/grouped/int8-order", {.matrix_reorder = reorder_all_alike}},
    {"norm/rms/576", {.norm = norm_without_factor}},
    {"route/groups/63", {.route = route_across_groups}},
    {"route/softmax/40", {.route = route_out_of_order}},
    {"grouped/swiglu/19", {.grouped_matmul = grouped_by_company}},
    {"grouped/swiglu/19", {.grouped_matmul = grouped_into_padding}},
    {"combine/20", {.combine = combine_in_another_order}},
    {"lora/store/83", {.lora = lora_by_company}},
    {"lora/no-term", {.lora = lora_that_adds_zero}},
    {"attention/long-window", {.attention = attention_one_key_short}},
    {"attention/first-key", {.attention = attention_over_stale_keys}},
    {"attention/plain", {.attention = attention_by_position_limit}},
    {"recurrent/cuts/1x", {.convolve = convolve_without_history}},
    {"recurrent/drafts", {.delta_rule = delta_rule_that_keeps_drafts}},
    {"recurrent/snapshots", {.delta_rule = delta_rule_with_a_snapshot_one_bit_off}},
    {"recurrent/shares/4x", {.delta_rule = delta_rule_by_head_count}},
    {"sample/random/515", {.sample = sample_by_task}},
    {"sample/greedy", {.sample = sample_into_its_logits}},
};

static struct backend *create(const void *replacements, struct error *err)
{
    static struct backend_ops ops;
    const struct backend_ops *planted = replacements;
    struct backend *backend = cpu_backend_create(&(struct cpu_options){.threads = 1}, err);
    if (!backend) return NULL;
    sound = backend->ops;
    ops = *sound;
    ops.matrix_create = planted->matrix_create ? planted->matrix_create : create_and_remember;
    if (planted->matrix_fill) ops.matrix_fill = planted->matrix_fill;
    if (planted->matrix_reorder) ops.matrix_reorder = planted->matrix_reorder;
    if (planted->matmul) ops.matmul = planted->matmul;
    if (planted->norm) ops.norm = planted->norm;
    if (planted->route) ops.route = planted->route;
    if (planted->grouped_matmul) ops.grouped_matmul = planted->grouped_matmul;
    if (planted->combine) ops.combine = planted->combine;
    if (planted->lora) ops.lora = planted->lora;
    if (planted->attention) ops.attention = planted->attention;
    if (planted->convolve) ops.convolve = planted->convolve;
    if (planted->delta_rule) ops.delta_rule = planted->delta_rule;
    if (planted->sample) ops.sample = planted->sample;
    backend->ops = &ops;
    return backend;
}

static int run(const char *case_prefix, const struct backend_ops *planted)
{
    char *arguments[] = {"conformance", (char *)case_prefix};
    return conformance_main(COUNT_OF(arguments), arguments, &(struct subject){"planted", create, planted}, 1);
}

START_TEST(planted_fault_is_found)
{
    ck_assert_int_eq(run(faults[_i].case_prefix, &(struct backend_ops){0}), CONFORMANCE_PASSED);
    ck_assert_int_eq(run(faults[_i].case_prefix, &faults[_i].ops), CONFORMANCE_FAILED);
}
END_TEST

START_TEST(running_no_case_is_a_failure)
{
    ck_assert_int_eq(run("no-such-case", &(struct backend_ops){0}), CONFORMANCE_FAILED);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, planted_fault_is_found, 0, COUNT_OF(faults));
    tcase_add_test(tests, running_no_case_is_a_failure);
}
