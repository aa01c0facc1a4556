/* The self-test passes on the shipped kernels, and names each fault that is planted in them. */
#include "kernels/cuda/self_test.h"
#include "tests/cuda/backend/fixture.h"

static void attention_with_wider_window(struct backend *backend, const struct attention_args *args)
{
    struct attention_args wrong = *args;
    wrong.window++;
    cuda_attention(backend, &wrong);
}

static void attention_without_sinks(struct backend *backend, const struct attention_args *args)
{
    struct attention_args wrong = *args;
    wrong.sinks = NULL;
    cuda_attention(backend, &wrong);
}

static void store_kv_with_plain_wide_values(struct backend *backend, const struct store_kv_args *args)
{
    struct store_kv_args wrong = *args;
    wrong.norms_values &= args->heads.size < 512;
    cuda_store_kv(backend, &wrong);
}

static void norm_without_factor(struct backend *backend, const struct norm_args *args)
{
    struct norm_args wrong = *args;
    wrong.in_factor = 1;
    cuda_norm(backend, &wrong);
}

static void route_without_groups(struct backend *backend, const struct route_args *args)
{
    struct route_args wrong = *args;
    wrong.routing.groups = 0;
    cuda_route(backend, &wrong);
}

static void grouped_matmul_without_bias(struct backend *backend, const struct grouped_matmul_args *args)
{
    struct grouped_matmul_args wrong = *args;
    if (args->in_by_pick) wrong.bias = NULL;
    cuda_grouped_matmul(backend, &wrong);
}

static void matmul_without_last_row(struct backend *backend, const struct matmul_args *args)
{
    struct matmul_args wrong = *args;
    wrong.rows--;
    cuda_matmul(backend, &wrong);
}

/* Far within any tolerance. */
static void attention_that_drifts_alone(struct backend *backend, const struct attention_args *args)
{
    struct attention_args wrong = *args;
    if (args->batch.row_count == 1) wrong.scale *= 1.001F;
    cuda_attention(backend, &wrong);
}

/* Right when it records, and wrong when it replays. */
static void replay_only_once(struct backend *backend, uint64_t key, void (*work)(void *), void *context)
{
    static bool has_recorded;
    (void)backend, (void)key;
    if (!has_recorded) work(context);
    has_recorded = true;
}

static void sample_from_fewer_ids(struct backend *backend, const struct sample_args *args)
{
    struct sample_args wrong = *args;
    wrong.vocabulary -= 10;
    cuda_sample(backend, &wrong);
}

static void lora_with_the_first_expert_alone(struct backend *backend, const struct lora_args *args)
{
    struct lora_args wrong = *args;
    wrong.experts = MIN(args->experts, 1);
    cuda_lora(backend, &wrong);
}

static void convolve_with_fewer_taps(struct backend *backend, const struct convolve_args *args)
{
    struct convolve_args wrong = *args;
    wrong.taps--;
    cuda_convolve(backend, &wrong);
}

static void convolve_with_a_lost_journal(struct backend *backend, const struct convolve_args *args)
{
    struct convolve_args wrong = *args;
    if (args->batch.row_count == 1) wrong.journals.first += 64;
    cuda_convolve(backend, &wrong);
}

static void delta_rule_with_one_state(struct backend *backend, const struct delta_rule_args *args)
{
    struct delta_rule_args wrong = *args;
    wrong.matrices.stride = 0;
    cuda_delta_rule(backend, &wrong);
}

static void accept_nothing(struct backend *backend, const struct accept_args *args)
{
    (void)backend, (void)args;
}

static void reorder_like_the_first_expert(struct backend *backend, struct matrix *weights, uint32_t expert,
                                          const uint32_t *order)
{
    enum { INPUTS = 72 }; /* Of the probe of experts. */
    static uint32_t first[INPUTS];
    if (expert == 0) memcpy(first, order, sizeof first);
    cuda_matrix_reorder(backend, weights, expert, first);
}

static struct matrix *create_fp8_as_int8(struct backend *backend, const struct matrix_shape *shape,
                                         struct error *err)
{
    struct matrix_shape wrong = *shape;
    if (wrong.coding.code == CODE_FP8) wrong.coding.code = CODE_INT8;
    return cuda_matrix_create(backend, &wrong, err);
}

static const struct {
    struct backend_ops planted;
    const char *message;
} FAULTS[] = {
    {{.attention = attention_with_wider_window}, "attention: row 101 differs from the reference"},
    {{.attention = attention_without_sinks}, "with heads of 64: attention: row 0 differs"},
    {{.store_kv = store_kv_with_plain_wide_values}, "with heads of 512: attention: row 0 differs"},
    {{.norm = norm_without_factor}, "residual sum: row 0 differs"},
    {{.route = route_without_groups}, "routing in groups: row"},
    {{.grouped_matmul = grouped_matmul_without_bias}, "grouped matmul: row 0 differs"},
    {{.lora = lora_with_the_first_expert_alone}, "adapters of experts, with SwiGLU: row 0 differs"},
    {{.matmul = matmul_without_last_row}, "matmul: row 143 differs from the reference by"},
    {{.matrix_reorder = reorder_like_the_first_expert}, "grouped matmul of reordered int8: row"},
    {{.matrix_create = create_fp8_as_int8}, "matmul of FP8: row 0 differs"},
    {{.attention = attention_that_drifts_alone}, "has other bits in a batch of 1 than in a batch of 144"},
    {{.convolve = convolve_with_fewer_taps}, "convolution: row 0 differs"},
    {{.convolve = convolve_with_a_lost_journal}, "convolution: row 68 has other bits in a batch of 1"},
    {{.delta_rule = delta_rule_with_one_state}, "delta rule: row 30 has other bits in a batch of 40"},
    {{.replay = replay_only_once}, "replayed from a graph"},
    {{.sample = sample_from_fewer_ids}, "sample: row 0's report differs"},
    {{.accept = accept_nothing}, "accept: the tokens differ"},
};

static void plant(struct backend_ops *operations, const struct backend_ops *planted)
{
    if (planted->attention) operations->attention = planted->attention;
    if (planted->store_kv) operations->store_kv = planted->store_kv;
    if (planted->norm) operations->norm = planted->norm;
    if (planted->route) operations->route = planted->route;
    if (planted->grouped_matmul) operations->grouped_matmul = planted->grouped_matmul;
    if (planted->lora) operations->lora = planted->lora;
    if (planted->convolve) operations->convolve = planted->convolve;
    if (planted->delta_rule) operations->delta_rule = planted->delta_rule;
    if (planted->matmul) operations->matmul = planted->matmul;
    if (planted->matrix_create) operations->matrix_create = planted->matrix_create;
    if (planted->matrix_reorder) operations->matrix_reorder = planted->matrix_reorder;
    if (planted->replay) operations->replay = planted->replay;
    if (planted->sample) operations->sample = planted->sample;
    if (planted->accept) operations->accept = planted->accept;
}

START_TEST(each_planted_fault_is_named)
{
    struct backend *backend = open_backend(true);
    struct cuda_device *device = device_of(backend);
    const struct backend_ops shipped = device->operations;
    for (size_t i = 0; i < COUNT_OF(FAULTS); i++) {
        plant(&device->operations, &FAULTS[i].planted);
        struct error err = {0};
        ck_assert_msg(!cuda_self_test(backend, &err), "missed: %s", FAULTS[i].message);
        expect_message(&err, FAULTS[i].message);
        device->operations = shipped;
    }
    backend->ops->destroy(backend);
}
END_TEST

START_TEST(it_passes_with_graphs_and_without_bank_conflicts)
{
    struct backend *backend = open_backend(true);
    const struct emulator_counts counts = emulator_read_counts();
    ck_assert_uint_gt(counts.graph_launches, 0);
    ck_assert_uint_gt(counts.matrix_loads, 0);
    ck_assert_uint_eq(counts.conflicted_loads, 0);
    ck_assert_uint_eq(device_of(backend)->multiprocessors, 4);
    backend->ops->destroy(backend);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, it_passes_with_graphs_and_without_bank_conflicts);
    tcase_add_test(tests, each_planted_fault_is_named);
}
