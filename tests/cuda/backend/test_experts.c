/* What a grouped matmul costs on a large card, and that neither a graph nor the choice of kernel fixes a
 * routing or changes a bit. */
#include "tests/cuda/backend/fixture.h"

enum { MOST_ROWS = 300, MOST_PICKS = 2 * MOST_ROWS, MOST_EXPERTS = 128 };

struct lists {
    struct batch_row rows[MOST_ROWS];
    float logits[MOST_ROWS * MOST_EXPERTS], weights[MOST_PICKS];
    uint32_t experts[MOST_PICKS], by_expert[MOST_PICKS], starts[MOST_EXPERTS + 1];
};

struct mixture {
    struct backend *backend;
    struct matrix_shape shape;
    struct lists *lists;
    struct grouped_matmul_args args;
};

static struct mixture mixture_create(struct matrix_shape shape, uint32_t top_k)
{
    struct error err = {0};
    struct backend *backend = open_backend(true);
    struct lists *lists = backend->ops->allocate(backend, sizeof *lists, &err);
    const struct backend_demand demand = {.picks = MOST_PICKS, .expert_inputs = shape.inputs};
    ck_assert(backend->ops->reserve(backend, &demand, &err));
    struct matrix *stack = backend->ops->matrix_create(backend, &shape, &err);
    /* The rest keep their zeros, which are as much work. */
    const uint32_t filled = MIN(shape.experts, 6);
    uint16_t *weights = random_operands(((size_t)shape.outputs + filled) * shape.inputs);
    for (uint32_t expert = 0; expert < filled; expert++)
        backend->ops->matrix_fill(backend, stack, expert, 0, shape.outputs,
                                  weights + (size_t)expert * shape.inputs);
    uint16_t *in = random_operands((size_t)MOST_ROWS * shape.inputs);
    const struct grouped_matmul_args args = {
        .out = backend->ops->allocate(backend, sizeof(float) * MOST_PICKS * shape.outputs, &err),
        .out_stride = shape.outputs,
        .in = copy_to_device(backend, in, sizeof *in * MOST_ROWS * shape.inputs),
        .weights = stack,
        .picks = {lists->experts, lists->weights, lists->by_expert, lists->starts, .top_k = top_k}};
    free(weights);
    free(in);
    return (struct mixture){backend, shape, lists, args};
}

static void mixture_destroy(const struct mixture *mixture)
{
    struct backend *backend = mixture->backend;
    backend->ops->release(backend, mixture->lists);
    backend->ops->release(backend, mixture->args.out);
    backend->ops->release(backend, (void *)mixture->args.in);
    backend->ops->matrix_destroy(backend, (struct matrix *)mixture->args.weights);
    backend->ops->destroy(backend);
}

/* Every row picks the experts below `favourites`, and others at random. */
static void set_logits(const struct mixture *mixture, uint32_t favourites)
{
    static float logits[MOST_ROWS * MOST_EXPERTS];
    uint32_t state = 1;
    for (size_t i = 0; i < COUNT_OF(logits); i++)
        logits[i] = self_test_number(&state) + (i % mixture->shape.experts < favourites ? 3.0F : 0.0F);
    mixture->backend->ops->upload(mixture->backend, mixture->lists->logits, logits, sizeof logits);
    finish(mixture->backend);
}

static void route_and_multiply(void *context)
{
    const struct mixture *mixture = context;
    const struct route_args route = {
        .picks = mixture->args.picks,
        .logits = mixture->lists->logits,
        .routing = {mixture->shape.experts, mixture->args.picks.top_k, SCORING_SOFTMAX, .scale = 1},
        .rows = mixture->lists->rows};
    mixture->backend->ops->route(mixture->backend, &route);
    mixture->backend->ops->grouped_matmul(mixture->backend, &mixture->args);
}

/* An element that is not written comes back as NaN. Returns the bytes of `out`. */
static size_t run(struct mixture *mixture, uint32_t rows, bool replayed, float *out)
{
    struct backend *backend = mixture->backend;
    const size_t bytes = sizeof *out * rows * mixture->args.picks.top_k * mixture->shape.outputs;
    memset(out, 0xff, bytes);
    backend->ops->upload(backend, mixture->args.out, out, bytes);
    mixture->args.picks.rows = rows;
    emulator_take_load();
    if (replayed)
        backend->ops->replay(backend, rows, route_and_multiply, mixture);
    else
        route_and_multiply(mixture);
    copy_to_host(backend, out, mixture->args.out, bytes);
    return bytes;
}

enum { OUTPUTS = 40 };

static const struct matrix_shape STACKS[] = {
    {OUTPUTS, 136, OUTPUTS, NUMBER_BF16, MATRIX_PLAIN, .experts = 6},
    {OUTPUTS, 40, MAX_VOCABULARY, NUMBER_BF16, MATRIX_PLAIN, .experts = 6}, /* Without split-K. */
    {OUTPUTS, 192, OUTPUTS, NUMBER_BF16, MATRIX_DRAFT, .experts = 6},
    {OUTPUTS, 72, MAX_VOCABULARY, NUMBER_BF16, MATRIX_INT8, .experts = 6},
};

/* Every row picks the first expert, which so needs several blocks of most kernels. */
START_TEST(any_kernel_gives_a_pick_the_same_bits)
{
    static const uint32_t row_counts[] = {1, 12, 23, 47, 70, 130};
    static float expected[MOST_PICKS * OUTPUTS], found[MOST_PICKS * OUTPUTS];
    struct mixture mixture = mixture_create(STACKS[_i], 2);
    set_logits(&mixture, 1);
    run(&mixture, MOST_ROWS, false, expected);
    for (size_t i = 0; i < COUNT_OF(expected); i++) ck_assert(float_is_finite(expected[i]));
    for (size_t i = 0; i < 2 * COUNT_OF(row_counts); i++) {
        device_of(mixture.backend)->has_wgmma = i % 2;
        ck_assert(memcmp(found, expected, run(&mixture, row_counts[i / 2], false, found)) == 0);
    }
    mixture_destroy(&mixture);
}
END_TEST

START_TEST(a_graph_follows_the_routing_of_each_replay)
{
    enum { ROWS = 20 };
    static float expected[2 * ROWS * OUTPUTS], found[2 * ROWS * OUTPUTS];
    struct mixture mixture = mixture_create(STACKS[_i], 2);
    for (uint32_t favourites = 0; favourites <= 2; favourites++) {
        set_logits(&mixture, favourites);
        const size_t bytes = run(&mixture, ROWS, false, expected);
        ck_assert(memcmp(found, expected, bytes) != 0); /* The routing has changed. */
        ck_assert(memcmp(found, expected, run(&mixture, ROWS, true, found)) == 0);
    }
    mixture_destroy(&mixture);
}
END_TEST

/* Half of Qwen3-30B-A3B's gate and up, as one of two ranks has it, but for the count of experts. */
START_TEST(a_decode_step_streams_the_picked_experts_alone)
{
    enum { TOP_K = 8, SHARE = 768, INPUTS = 2048, PRODUCT_WEIGHTS = 16 * 16 };
    static const uint32_t row_counts[] = {1, 4};
    static float out[4 * TOP_K * SHARE];
    struct mixture mixture = mixture_create(
        (struct matrix_shape){SHARE, INPUTS, 2 * SHARE, NUMBER_BF16, MATRIX_PLAIN, .experts = 32}, TOP_K);
    device_of(mixture.backend)->multiprocessors = H100_MULTIPROCESSORS;
    set_logits(&mixture, TOP_K);
    run(&mixture, row_counts[_i], false, out);
    const struct emulator_load load = emulator_take_load();
    ck_assert_uint_eq(load.products * PRODUCT_WEIGHTS, (uint64_t)TOP_K * SHARE * INPUTS);
    ck_assert_uint_ge(load.bytes_in_flight, 2 << 20);
    mixture_destroy(&mixture);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, any_kernel_gives_a_pick_the_same_bits, 0, COUNT_OF(STACKS));
    tcase_add_loop_test(tests, a_graph_follows_the_routing_of_each_replay, 0, COUNT_OF(STACKS));
    tcase_add_loop_test(tests, a_decode_step_streams_the_picked_experts_alone, 0, 2);
}
