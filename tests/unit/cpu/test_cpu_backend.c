/* The CPU back end's options, refusals and memory. tests/kernels checks its arithmetic. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/memory.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/pages.h"
#include "tests/kernels/weights.h"
#include "tests/unit/unit.h"

static struct error err;

static struct backend traits_of(struct cpu_options options)
{
    struct backend *backend = cpu_backend_create(&options, &err);
    ck_assert_ptr_nonnull(backend);
    const struct backend traits = *backend;
    backend->ops->destroy(backend);
    return traits;
}

START_TEST(only_the_cache_type_and_the_activations_change_the_arithmetic)
{
    const struct backend plain = traits_of((struct cpu_options){0});
    const struct backend portable = traits_of((struct cpu_options){.kernels = "portable", .threads = 3});
    const struct backend small =
        traits_of((struct cpu_options){.kernels = "portable", .ranks = 100000, .kv_16_bit = true});
    ck_assert_str_eq(portable.description, "cpu (portable, 3 threads)");
    ck_assert_str_eq(small.description, "cpu (portable, 1 thread, 16-bit KV cache)");
    ck_assert_str_eq(portable.arithmetic, plain.arithmetic);

    struct backend modes[6];
    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        modes[i] = traits_of(
            (struct cpu_options){.threads = 1, .kv_16_bit = i % 2, .activations = (enum activations)(i / 2)});
        for (size_t j = 0; j < i; j++) ck_assert_str_ne(modes[i].arithmetic, modes[j].arithmetic);
    }
}
END_TEST

START_TEST(refuses_by_name)
{
    ck_assert_ptr_null(cpu_backend_create(&(struct cpu_options){.kernels = "mmx"}, &err));
    ck_assert(strstr(err.message, "\"mmx\"") && strstr(err.message, "portable"));

    struct backend *backend = cpu_backend_create(&(struct cpu_options){0}, &err);
    ck_assert_uint_eq(backend->ops->kv_block_bytes(backend, (struct head_shape){1, 1, 514}, &err), 0);
    ck_assert_ptr_nonnull(strstr(err.message, "head size: 514"));
    ck_assert_ptr_null(backend->ops->allocate(backend, SIZE_MAX, &err));
    ck_assert_ptr_nonnull(strstr(err.message, "cannot allocate"));
    const struct matrix_shape vast = {.outputs = UINT32_MAX, .inputs = UINT32_MAX};
    ck_assert_ptr_null(backend->ops->matrix_create(backend, &vast, &err));
    const struct matrix_shape vast_stack = {.outputs = 1U << 31, .inputs = 1U << 21, .experts = MAX_EXPERTS};
    ck_assert_ptr_null(backend->ops->matrix_create(backend, &vast_stack, &err));
    const struct matrix_shape vast_codes = {
        .outputs = UINT32_MAX, .inputs = UINT32_MAX, CODED(INT4, F16, 32, ZEROS, ORDER)};
    ck_assert_ptr_null(backend->ops->matrix_create(backend, &vast_codes, &err));
    backend->ops->destroy(backend);
}
END_TEST

static const struct {
    struct matrix_shape format;
    double bits; /* For each weight, as a checkpoint stores them, but that a zero takes a byte. */
} stored_sizes[] = {
    {{ROUNDED(INT8, F32)}, 8.5},
    {{ROUNDED(INT4, BF16)}, 4.5},
    {{ROUNDED(DRAFT, BF16)}, 4.5},
    {{CODED(INT4, F16, 128, ZEROS)}, 4 + 24.0 / 128},
    {{CODED(INT8, BF16, 4096)}, 8 + 16.0 / 4096},
    {{CODED(FP8, F32, 128)}, 8.25},
    {{CODED(FP4, E8M0, 32)}, 4.25},
};

static double bits_for_each_weight(struct matrix_shape shape, enum activations activations)
{
    shape.inputs = 4096;
    return 8.0 * (double)matrix_lay_out(&shape, activations).panel_bytes / PANEL_OUTPUTS / shape.inputs;
}

START_TEST(codes_stay_at_their_stored_size)
{
    for (enum activations each = ACTIVATIONS_F32; each <= ACTIVATIONS_INT8; each++)
        ck_assert_double_le(bits_for_each_weight(stored_sizes[_i].format, each),
                            1.001 * stored_sizes[_i].bits);
}
END_TEST

START_TEST(the_faster_arithmetics_keep_floats_as_bf16)
{
    const struct matrix_shape floats = {ROUNDED(PLAIN, F32)};
    ck_assert_double_eq(bits_for_each_weight(floats, ACTIVATIONS_F32), 32);
    ck_assert_double_eq(bits_for_each_weight(floats, ACTIVATIONS_BF16), 16);
    ck_assert_double_eq(bits_for_each_weight(floats, ACTIVATIONS_INT8), 16);
}
END_TEST

static size_t resident_bytes(void *memory, size_t bytes)
{
    const size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE), pages = bytes / page_bytes;
    unsigned char *states = NEW_ARRAY(unsigned char, pages);
    ck_assert_int_eq(mincore(memory, bytes, states), 0);
    size_t resident = 0;
    for (size_t i = 0; i < pages; i++) resident += states[i] & 1;
    free(states);
    return resident * page_bytes;
}

START_TEST(pages_cost_nothing_until_written)
{
    enum { BYTES = 256 << 20 };
    struct page_heap heap = {0};
    char *memory = pages_allocate(&heap, BYTES, &err);
    ck_assert_uint_eq(resident_bytes(memory, BYTES), 0);
    memory[BYTES / 2] = 1;
    const size_t resident = resident_bytes(memory, BYTES);
    ck_assert(resident > 0 && resident <= 2 << 20);
    pages_release_all(&heap);
}
END_TEST

START_TEST(a_shared_mapping_lasts_as_long_as_its_allocations)
{
    struct page_heap heap = {.shared_bytes = 1 << 16};
    char *first = pages_allocate(&heap, 1, &err), *second = pages_allocate(&heap, 300, &err);
    char *large = pages_allocate(&heap, 1 << 17, &err);
    ck_assert_ptr_eq(second, first + 256);
    pages_release(&heap, first);
    pages_release(&heap, large);
    ck_assert_int_eq(second[299], 0);
    pages_release(&heap, second);
    ck_assert_ptr_null(heap.mappings);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, only_the_cache_type_and_the_activations_change_the_arithmetic);
    tcase_add_test(tests, refuses_by_name);
    tcase_add_loop_test(tests, codes_stay_at_their_stored_size, 0, COUNT_OF(stored_sizes));
    tcase_add_test(tests, the_faster_arithmetics_keep_floats_as_bf16);
    tcase_add_test(tests, pages_cost_nothing_until_written);
    tcase_add_test(tests, a_shared_mapping_lasts_as_long_as_its_allocations);
}
