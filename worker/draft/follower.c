#include "worker/draft/follower.h"

#include "common/numbers.h"

static struct follower *follower_of(struct drafter *drafter)
{
    return (struct follower *)drafter;
}

void follower_open_cache(struct drafter *drafter, uint32_t page_count)
{
    struct follower *follower = follower_of(drafter);
    follower->filled_places = ARENA_ARRAY(&follower->proposer.device->arena, uint8_t, page_count);
    if (follower->cache.states)
        follower->states = own_states_create(&follower->proposer, follower->cache.states, page_count);
}

static void follow_copy(struct drafter *drafter, struct block_copy copy)
{
    struct follower *follower = follower_of(drafter);
    follower->filled_places[copy.to] = follower->filled_places[copy.from];
    if (follower->states) own_states_forget_page(follower->states, copy.to);
}

/* How many places of a sequence's block lie before `position`. */
static uint8_t places_before(uint32_t position, uint32_t block_index)
{
    const uint32_t start = block_index * TOKENS_PER_BLOCK;
    return position <= start ? 0 : (uint8_t)MIN(position - start, (uint32_t)TOKENS_PER_BLOCK);
}

static void invalidate(struct drafter *drafter, const struct sequences *sequences, const struct work *work,
                       uint32_t end)
{
    struct follower *follower = follower_of(drafter);
    const uint32_t *blocks = sequences->slots[work->slot].blocks;
    const uint32_t first_index = work->first / TOKENS_PER_BLOCK;
    uint32_t *full_blocks = &follower->full_blocks[work->slot];
    *full_blocks = work->open ? 0 : MIN(*full_blocks, first_index);
    for (uint32_t index = first_index; index * TOKENS_PER_BLOCK < end; index++) {
        uint8_t *filled = &follower->filled_places[blocks[index]];
        *filled = MIN(*filled, places_before(work->first, index));
        if (follower->states) own_states_forget_page(follower->states, blocks[index]);
    }
    if (follower->states) own_states_invalidate(follower->states, work);
}

static void mark_filled(struct follower *follower, const struct sequence *sequence, uint32_t first_index,
                        uint32_t end)
{
    for (uint32_t index = first_index; index * TOKENS_PER_BLOCK < end; index++) {
        uint8_t *filled = &follower->filled_places[sequence->blocks[index]];
        *filled = MAX(*filled, places_before(end, index));
    }
}

/* The first position before `end` that the drafter lacks, or `end`. */
static uint32_t first_missing(const struct follower *follower, const struct sequence *sequence,
                              uint32_t first_index, uint32_t end)
{
    for (uint32_t index = first_index; index * TOKENS_PER_BLOCK < end; index++) {
        const uint32_t filled = follower->filled_places[sequence->blocks[index]];
        if (filled < places_before(end, index)) return index * TOKENS_PER_BLOCK + filled;
    }
    return end;
}

static void add_rows(struct follower *follower, const struct sequences *sequences, uint32_t slot,
                     uint32_t missing, uint32_t end)
{
    for (uint32_t first = MAX(missing, follower->model->spec.first_key), count; first < end; first += count) {
        const uint32_t room = proposer_make_room(&follower->proposer, sequences);
        count = MIN(end - first, room);
        pass_add_rows(follower->proposer.pass, slot, first, count);
    }
}

void follower_catch_up(struct follower *follower, const struct sequences *sequences, uint32_t slot,
                       uint32_t end)
{
    const struct sequence *sequence = &sequences->slots[slot];
    uint32_t *full_blocks = &follower->full_blocks[slot];
    const uint32_t missing = first_missing(follower, sequence, *full_blocks, end);
    if (follower->states)
        own_states_catch_up(follower->states, sequences, slot, missing, end);
    else
        add_rows(follower, sequences, slot, missing, end);
    mark_filled(follower, sequence, *full_blocks, end);
    *full_blocks = end / TOKENS_PER_BLOCK;
}

void follower_keep_guesses(struct follower *follower, const struct sequences *sequences,
                           const struct draft_request *request, uint32_t count)
{
    mark_filled(follower, &sequences->slots[request->slot], request->position / TOKENS_PER_BLOCK,
                request->position + count);
}

bool follower_init(struct follower *follower, const struct decoder *decoder, const struct step_limits *limits,
                   struct error *err)
{
    const struct model *model = decoder->model;
    if (!kv_cache_init(&follower->cache, decoder->device, model->cache_layers, model->spec.layer_count, err))
        return false;
    follower->drafter = (struct drafter){
        .cache = &follower->cache,
        .open_cache = follower_open_cache,
        .follow_copy = follow_copy,
        .invalidate = invalidate,
    };
    follower->model = model;
    follower->full_blocks = ARENA_ARRAY(&decoder->device->arena, uint32_t, limits->slots);
    proposer_init(&follower->proposer, decoder, limits);
    follower->drafter.pass = follower->proposer.pass;
    return true;
}
