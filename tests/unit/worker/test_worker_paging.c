#include "tests/unit/unit.h"
#include "tests/unit/worker/paged_runner.h"
#include "worker/step/paging.h"

enum { KIB = 1024, WINDOW = 1024, CONTEXT = 1 << 17, MOST_LAYERS = 64 };

static const struct layout {
    uint32_t layers, period; /* The last layer of each period is full. 0: none is. */
    uint32_t sliding_kib, full_kib;
    uint32_t storing_layers; /* 0: all. */
    uint32_t drafter_layers, feature_bytes;
    uint32_t full_pages, sliding_pages;
} layouts[] = {
    {32, 1, 64, 64, .full_pages = 1},
    {32, 0, 64, 64, .sliding_pages = 1},
    {24, 2, 32, 32, .full_pages = 1, .sliding_pages = 1},
    {48, 6, 128, 128, .full_pages = 1, .sliding_pages = 5},
    {62, 6, 128, 128, .full_pages = 2, .sliding_pages = 11},
    {60, 6, 256, 128, .full_pages = 1, .sliding_pages = 10},
    {35, 5, 16, 32, .storing_layers = 15, .full_pages = 1, .sliding_pages = 2},
    {32, 0, 64, 64, .drafter_layers = 4, .full_pages = 1, .sliding_pages = 8},
    {32, 0, 64, 64, .drafter_layers = 1, .feature_bytes = 12 * KIB, .full_pages = 1, .sliding_pages = 8},
};

struct contents {
    struct cache_part parts[2 * MOST_LAYERS];
    struct kv_cache target, drafter;
    size_t bytes;
};

static struct block_contents fill(struct contents *all, const struct layout *layout)
{
    *all = (struct contents){
        .target = {.parts = all->parts, .part_count = layout->layers},
        .drafter = {.parts = all->parts + layout->layers, .part_count = layout->drafter_layers},
        .bytes = (size_t)layout->feature_bytes * TOKENS_PER_BLOCK};
    for (uint32_t i = 0; i < layout->layers + layout->drafter_layers; i++) {
        if (layout->storing_layers && i >= layout->storing_layers) continue;
        const bool full = layout->period && (i + 1) % layout->period == 0;
        all->parts[i].bytes = (size_t)KIB * (full ? layout->full_kib : layout->sliding_kib);
        all->parts[i].window = full ? 0 : WINDOW;
        all->bytes += all->parts[i].bytes;
    }
    return (struct block_contents){&all->target, &all->drafter, layout->feature_bytes};
}

static bool overlap(struct cache_part a, struct cache_part b)
{
    return a.table == b.table &&
           MAX(a.offset_bytes, b.offset_bytes) < MIN(a.offset_bytes + a.bytes, b.offset_bytes + b.bytes);
}

static size_t assert_sound_places(const struct layout *layout, struct cache_shape shape)
{
    struct contents all;
    const struct cache_pages pages = paging_place(fill(&all, layout), shape);
    const struct cache_part features = {.bytes = (size_t)layout->feature_bytes * TOKENS_PER_BLOCK};
    bool sound =
        pages.page_bytes % 256 == 0 && pages.page_bytes >= features.bytes &&
        (!features.bytes || pages.page_bytes == (size_t)pages.places_per_page * layout->feature_bytes);
    for (uint32_t i = 0; i < layout->layers + layout->drafter_layers; i++) {
        const struct cache_part part = all.parts[i];
        if (part.bytes == 0) continue;
        const bool slides = part.window && i < layout->layers;
        sound &= part.table < (slides ? pages.tables : shape.full_pages) && !overlap(part, features) &&
                 part.offset_bytes + part.bytes <= pages.page_bytes;
        for (uint32_t earlier = 0; earlier < i; earlier++) sound &= !overlap(part, all.parts[earlier]);
    }
    ck_assert(sound);
    return pages.page_bytes * pages.tables;
}

/* Features make the size of a page coarser. */
START_TEST(published_orders_of_layers_waste_little)
{
    struct contents all;
    const struct cache_shape shape = paging_choose(fill(&all, &layouts[_i]), CONTEXT);
    ck_assert_uint_eq(shape.full_pages, layouts[_i].full_pages);
    ck_assert_uint_eq(shape.sliding_pages, layouts[_i].sliding_pages);
    ck_assert_uint_eq(shape.window_blocks, shape.sliding_pages ? WINDOW / TOKENS_PER_BLOCK : 0);
    ck_assert_uint_le(assert_sound_places(&layouts[_i], shape),
                      all.bytes + all.bytes / (layouts[_i].feature_bytes ? 12 : 16));
}

START_TEST(a_rank_can_use_the_shape_that_another_chose)
{
    for (uint32_t full = 1; full < MAX_BLOCK_PAGES; full++)
        assert_sound_places(&layouts[_i], (struct cache_shape){full, (MAX_BLOCK_PAGES - full) / 2, 1});
}

START_TEST(a_window_that_the_context_never_reaches_changes_nothing)
{
    struct contents all;
    const struct cache_shape shape = paging_choose(fill(&all, &layouts[_i]), WINDOW);
    ck_assert_mem_eq(&shape, &FLAT_CACHE, sizeof shape);
}

/* From position 48, two blocks have only their full page, and two have both. */
START_TEST(a_plan_lists_no_sliding_page_of_a_passed_block)
{
    enum { FIRST = 3 * TOKENS_PER_BLOCK, PAGES = 6 };
    const struct tiny_worker worker = paged_worker_create((struct tiny_options){.batch_rows = 4});
    const struct sequence_settings settings = plain_settings(FIRST + 1);
    const uint32_t tokens[FIRST + 1] = {0};
    uint32_t pages[PAGES + 1] = {0, 1, 2, 3, 4, 2 * TINY_BLOCKS - 1};
    struct work work = {0, &settings, {tokens, FIRST + 1}, {pages, 0}, .first = FIRST, .count = 1};
    const struct plan plan = {.work = &work, .work_count = 1};
    struct step_result result;
    struct error err;
    for (work.blocks.count = 0; work.blocks.count <= PAGES + 1; work.blocks.count++) {
        ck_assert_int_eq(model_runner_run(worker.runner, &plan, &result, &err), work.blocks.count == PAGES);
        if (work.blocks.count != PAGES) assert_error(&err, "blocks: ");
    }
    work.blocks.count = PAGES;
    pages[PAGES - 1]++;
    ck_assert(!model_runner_run(worker.runner, &plan, &result, &err));
    assert_error(&err, "blocks: 48 is not below 48");
    device_destroy(worker.device);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, published_orders_of_layers_waste_little, 0, COUNT_OF(layouts));
    tcase_add_loop_test(tests, a_rank_can_use_the_shape_that_another_chose, 0, COUNT_OF(layouts));
    tcase_add_loop_test(tests, a_window_that_the_context_never_reaches_changes_nothing, 0, COUNT_OF(layouts));
    tcase_add_test(tests, a_plan_lists_no_sliding_page_of_a_passed_block);
}
