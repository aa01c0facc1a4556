/* The suite must notice faults. Each is planted in a wrapper around the CPU back end. */
#include "common/numbers.h"
#include "kernels/cpu/cpu.h"
#include "kernels/math/formats.h"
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
    {"norm/rms/576", {.norm = norm_without_factor}},
    {"route/groups/63", {.route = route_across_groups}},
    {"route/softmax/40", {.route = route_out_of_order}},
    {"grouped/swiglu/19", {.grouped_matmul = grouped_by_company}},
    {"grouped/swiglu/19", {.grouped_matmul = grouped_into_padding}},
    {"combine/20", {.combine = combine_in_another_order}},
    {"attention/long-window", {.attention = attention_one_key_short}},
    {"attention/first-key", {.attention = attention_over_stale_keys}},
    {"attention/plain", {.attention = attention_by_position_limit}},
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
    if (planted->matmul) ops.matmul = planted->matmul;
    if (planted->norm) ops.norm = planted->norm;
    if (planted->route) ops.route = planted->route;
    if (planted->grouped_matmul) ops.grouped_matmul = planted->grouped_matmul;
    if (planted->combine) ops.combine = planted->combine;
    if (planted->attention) ops.attention = planted->attention;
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
