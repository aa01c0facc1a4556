#include "worker/draft/self_drafter.h"

#include "common/numbers.h"
#include "worker/draft/proposer.h"

struct self_drafter {
    struct drafter drafter;
    struct proposer proposer;
};

static uint32_t draft(struct drafter *drafter, const struct sequences *sequences,
                      struct draft_request *requests, uint32_t count)
{
    struct self_drafter *self = (struct self_drafter *)drafter;
    /* At the end of a prompt the target has yet to store the keys that a guess would need. */
    for (uint32_t i = 0; i < count; i++)
        if (requests[i].first < requests[i].position) requests[i].limit = 0;
    if (sequences->states) self->proposer.tracks = sequences->states->tracks;
    return proposer_draft(&self->proposer, sequences, requests, count);
}

struct drafter *self_drafter_create(const struct decoder *target, const struct step_limits *limits)
{
    struct self_drafter *self = ARENA_NEW(&target->device->arena, struct self_drafter);
    const struct decoder *decoder = decoder_create(target->device, target->model, PRECISION_LOW_BIT,
                                                   target->cache, MIN(limits->slots, limits->batch_rows));
    proposer_init(&self->proposer, decoder, limits);
    self->drafter = (struct drafter){.kind = "self", .pass = self->proposer.pass, .draft = draft};
    return &self->drafter;
}
