#include "worker/draft/eagle_drafter.h"

#include "worker/draft/follower.h"

struct eagle_drafter {
    struct follower follower;
    struct eagle eagle;
};

static struct eagle_drafter *state_of(struct drafter *drafter)
{
    return (struct eagle_drafter *)drafter;
}

static void open_cache(struct drafter *drafter, uint32_t page_count)
{
    follower_open_cache(drafter, page_count);
    state_of(drafter)->eagle.features = (float *)drafter->cache->pages.memory;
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
    struct drafter *drafter = &state->follower.drafter;
    drafter->kind = head->kind == EAGLE_3 ? "eagle3" : "eagle";
    drafter->draft = draft;
    drafter->feature_bytes = head->model->spec.hidden * sizeof(float);
    drafter->open_cache = open_cache;
    return drafter;
}
