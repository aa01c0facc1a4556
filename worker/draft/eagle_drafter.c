#include "worker/draft/eagle_drafter.h"

#include "worker/draft/follower.h"

struct eagle_drafter {
    struct follower follower;
    struct eagle eagle;
    size_t feature_bytes; /* Of one position. */
};

static struct eagle_drafter *state_of(struct drafter *drafter)
{
    return (struct eagle_drafter *)drafter;
}

static void open_cache(struct drafter *drafter, uint32_t block_count)
{
    struct eagle_drafter *state = state_of(drafter);
    follower_open_cache(drafter, block_count);
    state->eagle.features = device_allocate(state->follower.proposer.device, block_count,
                                            TOKENS_PER_BLOCK * state->feature_bytes);
}

static void copy_block(struct drafter *drafter, struct block_copy copy)
{
    const struct eagle_drafter *state = state_of(drafter);
    const struct device *device = state->follower.proposer.device;
    const size_t row_bytes = state->feature_bytes;
    char *features = (char *)state->eagle.features;
    const struct copy_args args = {.to = features + row_bytes * TOKENS_PER_BLOCK * copy.to,
                                   .from = features + row_bytes * TOKENS_PER_BLOCK * copy.from,
                                   .to_stride_bytes = row_bytes,
                                   .from_stride_bytes = row_bytes,
                                   .row_bytes = row_bytes,
                                   .rows = TOKENS_PER_BLOCK};
    device->ops->copy(device->backend, &args, 1);
    follower_copy_block(drafter, copy);
}

static uint32_t draft(struct drafter *drafter, const struct sequences *sequences,
                      struct draft_request *requests, uint32_t count)
{
    struct follower *follower = &state_of(drafter)->follower;
    for (struct draft_request *request = requests; request < requests + count; request++) {
        /* A guess needs the feature of the position before, which only an earlier step can have left. */
        if (request->first < request->position || request->position == 0) request->limit = 0;
        if (request->limit) follower_catch_up(follower, sequences, request->slot, request->position);
    }
    const uint32_t passes = proposer_draft(&follower->proposer, sequences, requests, count);
    /* Only the first guess's row had the target's own feature. The others run again, accepted or not. */
    for (const struct draft_request *request = requests; request < requests + count; request++)
        if (request->drafted) follower_keep_guesses(follower, sequences, request, 1);
    return passes;
}

struct drafter *eagle_drafter_create(struct decoder *target, const struct eagle_head *head,
                                     const struct step_limits *limits, struct error *err)
{
    struct eagle_drafter *state = ARENA_NEW(&target->device->arena, struct eagle_drafter);
    eagle_init(&state->eagle, head, target, &state->follower.cache);
    if (!follower_init(&state->follower, state->eagle.decoder, limits, err)) return NULL;
    state->feature_bytes = head->model->spec.hidden * sizeof(float);
    struct drafter *drafter = &state->follower.drafter;
    drafter->kind = head->kind == EAGLE_3 ? "eagle3" : "eagle";
    drafter->draft = draft;
    drafter->block_bytes += TOKENS_PER_BLOCK * state->feature_bytes;
    drafter->open_cache = open_cache;
    drafter->copy_block = copy_block;
    return drafter;
}
