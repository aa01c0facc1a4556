/* The CPU back end's options, refusals and memory. tests/kernels checks its arithmetic. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/memory.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/pages.h"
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

START_TEST(only_the_cache_type_changes_the_arithmetic)
{
    const struct backend plain = traits_of((struct cpu_options){0});
    const struct backend portable = traits_of((struct cpu_options){.kernels = "portable", .threads = 3});
    const struct backend small =
        traits_of((struct cpu_options){.kernels = "portable", .ranks = 100000, .kv_16_bit = true});
    ck_assert_str_eq(portable.description, "cpu (portable, 3 threads)");
    ck_assert_str_eq(small.description, "cpu (portable, 1 thread, 16-bit KV cache)");
    ck_assert_str_eq(portable.arithmetic, plain.arithmetic);
    ck_assert_str_ne(small.arithmetic, plain.arithmetic);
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
    backend->ops->destroy(backend);
}
END_TEST

START_TEST(low_bit_weights_take_at_most_35_percent_of_the_room)
{
    for (uint32_t inputs = 128; inputs < 1000; inputs += 8) {
        const size_t full = matrix_panel_bytes(&(struct matrix_shape){.inputs = inputs, .type = NUMBER_BF16});
        ck_assert_uint_le(
            100 * matrix_panel_bytes(&(struct matrix_shape){.inputs = inputs, .format = MATRIX_DRAFT}),
            35 * full);
    }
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
    tcase_add_test(tests, only_the_cache_type_changes_the_arithmetic);
    tcase_add_test(tests, refuses_by_name);
    tcase_add_test(tests, low_bit_weights_take_at_most_35_percent_of_the_room);
    tcase_add_test(tests, pages_cost_nothing_until_written);
    tcase_add_test(tests, a_shared_mapping_lasts_as_long_as_its_allocations);
}
