#include "worker/draft/model_drafter.h"

#include "common/numbers.h"
#include "worker/draft/follower.h"

static void catch_up(void *follower, const struct sequences *sequences, const struct draft_request *request)
{
    follower_catch_up(follower, sequences, request->slot, request->position);
}

static uint32_t draft(struct drafter *drafter, const struct sequences *sequences,
                      struct draft_request *requests, uint32_t count)
{
    struct follower *follower = (struct follower *)drafter;
    const uint32_t context_tokens = follower->model->context_tokens;
    for (struct draft_request *request = requests; request < requests + count; request++) {
        const uint32_t room = context_tokens - MIN(request->position, context_tokens);
        request->limit = MIN(request->limit, room);
        if (request->limit && !follower->proposer.lead_in) catch_up(follower, sequences, request);
    }
    const uint32_t passes = proposer_draft(&follower->proposer, sequences, requests, count);
    /* The places of rejected guesses count too: the target writes them again before anything reads them. */
    for (const struct draft_request *request = requests; request < requests + count; request++)
        if (request->drafted) follower_keep_guesses(follower, sequences, request, request->drafted);
    return passes;
}

struct drafter *model_drafter_create(struct device *device, const struct model *model,
                                     enum precision precision, const struct step_limits *limits,
                                     struct error *err)
{
    struct follower *follower = ARENA_NEW(&device->arena, struct follower);
    const struct decoder *decoder =
        decoder_create(device, model, precision, &follower->cache, limits->batch_rows);
    if (!follower_init(follower, decoder, limits, err)) return NULL;
    follower->drafter.kind = "model";
    follower->drafter.draft = draft;
    /* Other models have their sampled rows together, so that only those go through the last layer. */
    if (follower->cache.states) follower->proposer.lead_in = catch_up;
    follower->proposer.context = follower;
    return &follower->drafter;
}
