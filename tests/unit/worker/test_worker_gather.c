/* One rank's view of a gather. The collective plays the other ranks, whose column c of row r holds 1000r + c.
 */
#include "common/memory.h"
#include "kernels/cpu/cpu.h"
#include "tests/unit/unit.h"
#include "tests/unit/worker/support.h"
#include "worker/group/gather.h"

enum { ROWS = 3, COLUMNS = 301, RANKS = 8 };

static struct split split;
static const struct backend_ops *cpu_ops;
static uint32_t launches;

static void counting_copy(struct backend *backend, const struct copy_args *copies, uint32_t count)
{
    launches++;
    cpu_ops->copy(backend, copies, count);
}

static void fill_share(uint32_t *to, uint32_t stride, struct share share)
{
    for (uint32_t row = 0; row < ROWS; row++)
        for (uint32_t i = 0; i < share.count; i++) to[row * stride + i] = 1000 * row + share.first + i;
}

static void play_other_ranks(struct collective *collective, void *parts, size_t part_bytes)
{
    for (uint32_t rank = 0; rank < RANKS; rank++)
        if (rank != collective->rank)
            fill_share((void *)((char *)parts + rank * part_bytes), split.most, split.shares[rank]);
}

START_TEST(uneven_shares_take_one_launch_to_pack_and_one_to_unpack)
{
    struct error err;
    split = split_columns(COLUMNS, (struct rank){(uint32_t)_i, RANKS});
    struct backend *backend = cpu_backend_create(&(struct cpu_options){.threads = 1}, &err);
    cpu_ops = backend->ops;
    struct backend_ops ops = *cpu_ops;
    ops.copy = counting_copy;
    struct collective collective = {.rank = (uint32_t)_i, .ranks = RANKS, .all_gather = play_other_ranks};
    struct device device = {backend, &ops, &collective, collective.rank, .ranks = RANKS};

    uint32_t matrix[ROWS * COLUMNS] = {0}, expected[ROWS * COLUMNS];
    void *parts = NEW_ARRAY(char, gather_scratch_bytes(&device, &split, ROWS, sizeof *matrix));
    fill_share(matrix + split.own.first, COLUMNS, split.own);
    launches = 0;
    gather_columns(&device, &(struct gather_args){matrix, parts, &split, ROWS, sizeof *matrix});
    fill_share(expected, COLUMNS, (struct share){0, COLUMNS});
    ck_assert_mem_eq(matrix, expected, sizeof matrix);
    ck_assert_uint_eq(launches, 2);
    free(parts);
    cpu_ops->destroy(backend);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, uneven_shares_take_one_launch_to_pack_and_one_to_unpack, 0, RANKS);
}
