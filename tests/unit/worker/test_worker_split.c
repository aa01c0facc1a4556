#include "common/numbers.h"
#include "tests/unit/unit.h"
#include "tests/unit/worker/support.h"

static void assert_deals_out(const struct split *split, uint32_t total, uint32_t rank, uint32_t ranks,
                             uint32_t unit)
{
    uint32_t end = 0;
    for (const struct share *share = split->shares; share < split->shares + ranks; share++) {
        ck_assert(share->first == end && share->count > 0 && share->count <= split->most);
        end += share->count;
    }
    ck_assert(end == total && split->total == total);
    ck_assert(split->own.first == split->shares[rank].first && split->own.count == split->shares[rank].count);
    ck_assert_uint_le(split->most, total / ranks + unit);
}

START_TEST(shares_cover_every_column_once)
{
    uint64_t random = 1;
    for (uint32_t trial = 0; trial < 500; trial++) {
        const uint32_t ranks = 1 + random_below(&random, MAX_RANKS), rank = random_below(&random, ranks);
        const uint32_t total = ranks + random_below(&random, trial % 2 ? 600 : 60000);
        const struct split split = split_columns(total, (struct rank){rank, ranks});
        assert_deals_out(&split, total, rank, ranks, 16);
    }
}

static void assert_holds_the_keys_of_its_queries(struct head_shape heads, struct rank rank)
{
    const struct head_split split = split_heads(heads, rank);
    const uint32_t group = heads.queries / heads.keys, size = heads.size;
    assert_deals_out(&split.queries, heads.queries * size, rank.index, rank.count, group * size);
    assert_deals_out(&split.key_sources, heads.keys * size, rank.index, rank.count, size);
    ck_assert(split.queries.own.count == split.heads.queries * size &&
              split.keys.count == split.heads.keys * size);
    for (uint32_t query = 0; query < split.heads.queries; query++)
        ck_assert_uint_eq((split.queries.own.first / size + query) / group * size,
                          split.keys.first + query / (split.heads.queries / split.heads.keys) * size);
    const struct share source = split.key_sources.own;
    ck_assert(source.first >= split.keys.first &&
              source.first + source.count <= split.keys.first + split.keys.count);
}

START_TEST(every_rank_holds_the_key_heads_that_its_queries_use)
{
    for (uint32_t keys = 1; keys <= 9; keys++)
        for (uint32_t queries = keys; queries <= 7 * keys; queries += keys)
            for (struct rank rank = {0, 1}; rank.count <= MIN(queries, (uint32_t)MAX_RANKS); rank.count++)
                for (rank.index = 0; rank.index < rank.count; rank.index++)
                    assert_holds_the_keys_of_its_queries((struct head_shape){queries, keys, 16}, rank);
}

START_TEST(every_rank_holds_the_key_heads_that_its_value_heads_use)
{
    const struct delta_shape shape = {3, 9, 20, 36};
    for (struct rank rank = {0, 1}; rank.count <= shape.value_heads; rank.count++)
        for (rank.index = 0; rank.index < rank.count; rank.index++) {
            const struct delta_split split = split_delta(shape, rank);
            const struct share heads = split.value_heads;
            assert_deals_out(&split.values, 9 * 36, rank.index, rank.count, 3 * 36);
            ck_assert(split.values.own.first == heads.first * 36 &&
                      split.values.own.count == heads.count * 36);
            ck_assert(split.shape.value_heads == heads.count &&
                      split.keys.count == split.shape.key_heads * 20);
            for (uint32_t head = 0; head < heads.count; head++)
                ck_assert_uint_eq((heads.first + head) / 3,
                                  split.keys.first / 20 + head / (heads.count / split.shape.key_heads));
        }
}

START_TEST(too_many_ranks_are_refused_with_the_sizes_that_work)
{
    struct error err;
    ck_assert(split_check_ranks(&tiny_spec, 4, &err) && !split_check_ranks(&tiny_spec, 5, &err));
    assert_error(&err, "--tensor-parallel: 5 ranks");
    assert_error(&err, "1 to 4");
}

void add_tests(TCase *tests)
{
    tcase_add_test(tests, shares_cover_every_column_once);
    tcase_add_test(tests, every_rank_holds_the_key_heads_that_its_queries_use);
    tcase_add_test(tests, every_rank_holds_the_key_heads_that_its_value_heads_use);
    tcase_add_test(tests, too_many_ranks_are_refused_with_the_sizes_that_work);
}
