#include "tests/unit/worker/mask_router.h"

#include <time.h>

#include "common/check.h"
#include "common/work_row.h"

static bool take_drafts(void *context, const struct drafts *drafts, struct error *err)
{
    (void)err;
    struct mask_router *router = context;
    router->drafts = *drafts;
    router->replays_at_drafts = tiny_replays;
    return true;
}

static bool wait_for_masks(void *context, uint32_t milliseconds)
{
    (void)milliseconds;
    return !((const struct mask_router *)context)->is_late;
}

/* Places go in rising runs with a jump between, and one that holds the right mask is not written again. */
static void add_row(struct mask_router *router, struct masks *masks, uint32_t previous)
{
    const uint32_t row = (uint32_t)masks->places.count++, place = (row + 3) % router->limits->mask_places;
    router->places[row] = rule_applies(previous) ? place : NO_MASK;
    if (!rule_applies(previous) || router->held[place] == previous) return;
    router->held[place] = previous;
    uint32_t *words = memset(router->words[masks->written.count], 0, sizeof *router->words);
    for (uint32_t id = 0; id < TINY_VOCABULARY; id++)
        words[id / MASK_WORD_IDS] |= (uint32_t)rule_allows(previous, id) << id % MASK_WORD_IDS;
    router->written[masks->written.count++] = place;
    masks->words.count += TINY_MASK_WORDS;
}

static struct word_list take_words(struct word_list *from, size_t count)
{
    CHECK(count <= from->count);
    const struct word_list taken = {from->items, count};
    *from = (struct word_list){from->items + count, from->count - count};
    return taken;
}

static bool give_masks(void *context, struct masks *masks, struct error *err)
{
    (void)err;
    struct mask_router *router = context;
    struct drafts *drafts = &router->drafts;
    router->replays_at_masks = tiny_replays;
    *masks = (struct masks){{router->written, 0}, {router->places, 0}, {(const uint32_t *)router->words, 0}};
    for (size_t i = 0; i < router->plan->work_count; i++) {
        const struct work *work = &router->plan->work[i];
        const struct masked_sequence sequence = router->sequences[i];
        if (!work->masked) continue;
        const uint32_t end = work->first + work->count;
        for (uint32_t position = end - work->reported; position < end; position++)
            if (position + 1 >= sequence.prompt_tokens) add_row(router, masks, sequence.tokens[position]);
        const struct word_list draft =
            work->draft_limit ? take_words(&drafts->ids, *take_words(&drafts->counts, 1).items) : work->draft;
        for (size_t j = 0; j < draft.count; j++) add_row(router, masks, draft.items[j]);
    }
    CHECK(drafts->counts.count == 0 && drafts->ids.count == 0);
    if (router->is_late) nanosleep(&(struct timespec){.tv_nsec = LATE_MASKS_NANOSECONDS}, NULL);
    return true;
}

void mask_router_attach(struct mask_router *router, const struct step_limits *limits, struct plan *plan,
                        const struct masked_sequence *sequences)
{
    CHECK(limits->mask_places <= MOST_MASKED_ROWS);
    for (size_t i = 0; i < plan->work_count; i++) /* No rule applies after token 0. */
        if (plan->work[i].open) memset(router->held, 0, sizeof router->held);
    router->source = (struct mask_source){router, take_drafts, wait_for_masks, give_masks};
    router->limits = limits;
    router->plan = plan;
    router->sequences = sequences;
    router->replays_at_drafts = router->replays_at_masks = 0;
    plan->mask_source = &router->source;
}
