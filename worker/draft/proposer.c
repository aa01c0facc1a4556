#include "worker/draft/proposer.h"

#include "common/numbers.h"

static const float FIRST_MEAN_SURPRISE = 0.7F, MEAN_SURPRISE_RATE = 0.03F;

void proposer_init(struct proposer *proposer, const struct decoder *decoder, const struct step_limits *limits)
{
    struct device *device = decoder->device;
    proposer->device = device;
    proposer->reports = device_allocate(device, limits->slots, sizeof(struct report_row));
    proposer->host_reports = ARENA_ARRAY(&device->arena, struct report_row, limits->slots);
    proposer->surprises = ARENA_ARRAY(&device->arena, float, limits->slots);
    proposer->mean_surprise = FIRST_MEAN_SURPRISE;
    /* Either model's vocabulary may be padded further than the other's. */
    const uint32_t vocabulary = MIN(decoder->model->spec.vocabulary, limits->vocabulary);
    proposer->pass = pass_create(
        decoder, limits->slots, (struct pass_output){.reports = proposer->reports, .vocabulary = vocabulary});
}

void proposer_flush(struct proposer *proposer, const struct sequences *sequences)
{
    proposer->passes += pass_run(proposer->pass, sequences);
}

uint32_t proposer_make_room(struct proposer *proposer, const struct sequences *sequences)
{
    if (pass_room(proposer->pass) == 0) proposer_flush(proposer, sequences);
    return pass_room(proposer->pass);
}

/* Reading a guess's probability means waiting for the device, which is free only on the host. */
static bool weighs_guesses(const struct proposer *proposer, const struct draft_request *request)
{
    return proposer->device->backend->shares_host_memory && request->usual > 0 &&
           request->drafted < request->limit;
}

/* With the request's own settings and noise, a drafter that is close to the target draws the same token
 * even where that is not the likeliest one. */
static void add_guess(struct proposer *proposer, const struct sequences *sequences,
                      struct draft_request *request, uint32_t index)
{
    struct sample_row row =
        sequences_sample_row(sequences, request->slot, request->position + request->drafted);
    if (request->drafted == 0 && proposer->lead_in) proposer->lead_in(proposer->context, sequences, request);
    request->drafted++;
    row.task = SAMPLE_GUESS;
    row.mode = weighs_guesses(proposer, request) ? REPORT_RAW_LOGPROBS : REPORT_TOKEN_ONLY;
    row.shape = (struct report_shape){0};
    row.report_first = index * REPORT_HEADER_WORDS;
    proposer_make_room(proposer, sequences);
    pass_add_rows(proposer->pass, row.slot, row.position, 1);
    if (proposer->tracks)
        pass_move_state(proposer->pass, &proposer->tracks[row.slot], 1,
                        request->position + proposer->settles_first_row);
    pass_add_sample(proposer->pass, &row);
}

/* A guess is the less likely to be accepted the more it surprised the drafter. So a draft goes on until its
 * guesses have held as much surprise as the usual number of average ones would, to the nearest guess. */
static void weigh_guesses(struct proposer *proposer, struct draft_request *requests, uint32_t count)
{
    const struct device *device = proposer->device;
    if (!device->backend->shares_host_memory) return;
    device->ops->download(device->backend, proposer->host_reports, proposer->reports,
                          count * sizeof(struct report_row));
    for (uint32_t i = 0; i < count; i++) {
        if (!weighs_guesses(proposer, &requests[i])) continue;
        const struct report_row *report = &proposer->host_reports[i];
        if (report->valid) {
            proposer->surprises[i] -= report->raw;
            proposer->mean_surprise += MEAN_SURPRISE_RATE * (-report->raw - proposer->mean_surprise);
        }
        const float enough = ((float)requests[i].usual - 0.5F) * proposer->mean_surprise;
        if (!report->valid || proposer->surprises[i] > enough) requests[i].limit = requests[i].drafted;
    }
}

uint32_t proposer_draft(struct proposer *proposer, const struct sequences *sequences,
                        struct draft_request *requests, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        proposer->surprises[i] = 0;
        if (requests[i].usual > 0 && !weighs_guesses(proposer, &requests[i]))
            requests[i].limit = MIN(requests[i].limit, requests[i].usual);
    }
    for (;;) {
        for (uint32_t i = 0; i < count; i++)
            if (requests[i].drafted < requests[i].limit) add_guess(proposer, sequences, &requests[i], i);
        if (!pass_run(proposer->pass, sequences)) break;
        proposer->passes++;
        weigh_guesses(proposer, requests, count);
    }
    const uint32_t passes = proposer->passes;
    proposer->passes = 0;
    return passes;
}
