/* Subscribers know just the blocks that can be reached, in whatever order a cache gains and loses them. This
 * file stands in for the batch. */
#include <stdlib.h>

#include "router/events/mirror.h"
#include "tests/unit/unit.h"

/* Blocks 0 and 1 begin prompts, and every block has two children. */
enum { BLOCKS = 30, FIRSTS = 2, ROUNDS = 4000 };

struct batch {
    uint64_t hashes[BLOCKS];
    bool told[PART_COUNT][BLOCKS];
};

static uint32_t parent_of(uint32_t block)
{
    return (block - FIRSTS) / 2;
}

void batch_store(struct batch *batch, enum cache_part part, const struct told_block *block)
{
    const uint32_t number = block->ids[0];
    ck_assert(!batch->told[part][number] && block->is_first == (number < FIRSTS));
    ck_assert(block->is_first || (batch->told[PART_FULL][parent_of(number)] &&
                                  batch->hashes[parent_of(number)] == block->parent_hash));
    batch->hashes[number] = block->hash;
    batch->told[part][number] = true;
}

void batch_remove(struct batch *batch, enum cache_part part, uint64_t hash)
{
    uint32_t number = 0;
    while (number < BLOCKS && batch->hashes[number] != hash) number++;
    ck_assert(number < BLOCKS && batch->told[part][number]);
    batch->told[part][number] = false;
}

void batch_clear(struct batch *batch, struct cache_shape shape)
{
    (void)shape;
    *batch = (struct batch){0};
}

static void change(struct mirror *mirror, enum cache_part part, uint32_t block, bool stored)
{
    struct entry entry = {
        .kind = stored ? ENTRY_STORED : ENTRY_REMOVED,
        .part = part,
        .has_content = part != PART_STATE,
        .is_first = block < FIRSTS,
        .key = {{(uint8_t)(block + 1)}},
        .before = {{(uint8_t)(block < FIRSTS ? 0 : parent_of(block) + 1)}},
        .ids = {block},
        .text = span_of("salt"),
    };
    mirror_follow(mirror, &entry);
}

static bool is_reachable(const bool *full, uint32_t block)
{
    return full[block] && (block < FIRSTS || is_reachable(full, parent_of(block)));
}

START_TEST(subscribers_know_what_can_be_reached)
{
    struct batch batch = {0};
    struct mirror *mirror = mirror_create(&batch, span_of("model"));
    bool held[PART_COUNT][BLOCKS] = {0};
    unsigned seed = (unsigned)_i;
    for (int round = 0; round < ROUNDS; round++) {
        const enum cache_part part = rand_r(&seed) % PART_COUNT;
        const uint32_t block = rand_r(&seed) % BLOCKS;
        if (held[part][block] && rand_r(&seed) % 3) continue;
        change(mirror, part, block, held[part][block] = !held[part][block]);
        if (round % 100 == 0) mirror_retell(mirror);
        bool reachable[PART_COUNT][BLOCKS];
        for (enum cache_part each = 0; each < PART_COUNT; each++)
            for (uint32_t i = 0; i < BLOCKS; i++)
                reachable[each][i] = held[each][i] && is_reachable(held[PART_FULL], i);
        ck_assert_mem_eq(batch.told, reachable, sizeof reachable);
    }
    mirror_destroy(mirror);
}
END_TEST

START_TEST(without_full_pages_the_way_to_a_window_lasts_as_long_as_the_window)
{
    struct batch batch = {0};
    struct mirror *mirror = mirror_create(&batch, span_of("model"));
    mirror_follow(mirror, &(struct entry){ENTRY_CLEARED, .shape = {.sliding_pages = 1, .window_blocks = 1}});
    const uint32_t path[] = {0, 2, 6};
    for (size_t i = 0; i < 3; i++) change(mirror, PART_SLIDING, path[i], true);
    for (size_t i = 0; i < 3; i++) {
        ck_assert(batch.told[PART_FULL][0] && batch.told[PART_FULL][2] && batch.told[PART_FULL][6]);
        change(mirror, PART_SLIDING, path[i], false);
    }
    ck_assert_mem_eq(batch.told, (struct batch){0}.told, sizeof batch.told);
    mirror_destroy(mirror);
}
END_TEST

START_TEST(after_a_loss_nothing_stale_is_known)
{
    struct batch batch = {0};
    struct mirror *mirror = mirror_create(&batch, span_of("model"));
    change(mirror, PART_FULL, 0, true);
    mirror_follow(mirror, &(struct entry){.kind = ENTRY_LOST});
    change(mirror, PART_FULL, 2, true);
    change(mirror, PART_FULL, 0, false);
    ck_assert(!batch.told[PART_FULL][0] && !batch.told[PART_FULL][2]);
    change(mirror, PART_FULL, 0, true);
    ck_assert(batch.told[PART_FULL][0] && batch.told[PART_FULL][2]);
    mirror_destroy(mirror);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, subscribers_know_what_can_be_reached, 0, 5);
    tcase_add_test(tests, without_full_pages_the_way_to_a_window_lasts_as_long_as_the_window);
    tcase_add_test(tests, after_a_loss_nothing_stale_is_known);
}
