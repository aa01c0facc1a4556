#include "worker/step/masking.h"

#include "common/check.h"
#include "common/clock.h"
#include "common/work_row.h"
#include "worker/step/plan_check.h"

/* Under the default flags, either lets every row of a batch have a mask of its own. */
enum { LEAST_PLACES = 2048, PLACES_PER_SLOT = 8 };

struct masking {
    struct device *device;
    const struct step_limits *limits;
    const struct sequences *sequences;
    bool *filled; /* For each place. */
    /* A GPU's masks wait here for the model's pass to end. device_send would hold the host up until then. */
    uint32_t *staged_masks;

    uint32_t *samples; /* One for each masked row. */
    uint32_t sample_count;

    uint32_t *draft_counts;            /* One for each slot. */
    uint32_t *draft_words, *draft_ids; /* For each token: where the table of tokens has it, and what. */
    uint32_t *device_words, *device_ids;
};

uint32_t masking_places(const struct step_limits *limits)
{
    return MIN(limits->batch_rows, MAX(limits->slots * PLACES_PER_SLOT, (uint32_t)LEAST_PLACES));
}

struct masking *masking_create(struct device *device, const struct step_limits *limits,
                               const struct sequences *sequences)
{
    struct arena *arena = &device->arena;
    const size_t places = limits->mask_places, list_bytes = places * sizeof(uint32_t);
    struct masking *masking = ARENA_NEW(arena, struct masking);
    *masking = (struct masking){.device = device, .limits = limits, .sequences = sequences};
    masking->filled = ARENA_ARRAY(arena, bool, places);
    if (!device->backend->shares_host_memory)
        masking->staged_masks = device_allocate_staging(device, list_bytes * limits_mask_words(limits));
    masking->samples = ARENA_ARRAY(arena, uint32_t, places);
    masking->draft_counts = ARENA_ARRAY(arena, uint32_t, limits->slots);
    masking->draft_words = ARENA_ARRAY(arena, uint32_t, places);
    masking->draft_ids = device_allocate_staging(device, list_bytes);
    masking->device_words = device_allocate(device, list_bytes, 1);
    masking->device_ids = device_allocate(device, list_bytes, 1);
    return masking;
}

/* ---- Drafts */

/* One kernel gathers them, so that one download brings all. It moves bits, whatever they mean as floats. */
static bool download_drafts(struct masking *masking, uint32_t count, struct error *err)
{
    struct device *device = masking->device;
    const struct move_args gather = {.to = (float *)masking->device_ids,
                                     .from = (const float *)masking->sequences->tables.tokens,
                                     .from_index = masking->device_words,
                                     .to_stride = 1,
                                     .from_stride = 1,
                                     .count = count,
                                     .width = 1};
    device_send(device, masking->device_words, masking->draft_words, count * sizeof(uint32_t));
    device->ops->move(device->backend, &gather);
    device->ops->download(device->backend, masking->draft_ids, masking->device_ids, count * sizeof(uint32_t));
    return device_finish(device, err);
}

bool masking_send_drafts(struct masking *masking, const struct plan *plan, const struct outcome *outcomes,
                         struct error *err)
{
    if (masking->device->rank > 0) return true;
    uint32_t lists = 0, ids = 0;
    for (size_t i = 0; i < plan->work_count; i++) {
        const struct work *work = &plan->work[i];
        if (!work_sends_draft(work)) continue;
        const uint32_t first =
            work->slot * masking->sequences->tables.token_stride + work->first + work->count;
        masking->draft_counts[lists++] = outcomes[i].drafted;
        for (uint32_t j = 0; j < outcomes[i].drafted; j++) masking->draft_words[ids++] = first + j;
    }
    if (lists == 0) return true;
    if (ids > 0 && !download_drafts(masking, ids, err)) return false;
    const struct drafts drafts = {{masking->draft_counts, lists}, {masking->draft_ids, ids}};
    return plan->mask_source->send_drafts(plan->mask_source->context, &drafts, err);
}

/* ---- Masks */

void masking_add(struct masking *masking, uint32_t sample)
{
    CHECK(masking->sample_count < masking->limits->mask_places);
    masking->samples[masking->sample_count++] = sample;
}

static struct list_range range_of(const struct masking *masking, uint32_t place)
{
    const uint32_t words = limits_mask_words(masking->limits);
    return (struct list_range){masking->sequences->first_mask_word + place * words, words};
}

/* One transfer takes each run of neighbouring places. */
static void write_masks(const struct masking *masking, const struct masks *masks)
{
    const struct device *device = masking->device;
    const size_t mask_words = limits_mask_words(masking->limits);
    const uint32_t *places = masks->written.items, *words = masks->words.items;
    if (masking->staged_masks && masks->words.count)
        words = memcpy(masking->staged_masks, words, masks->words.count * sizeof *words);
    for (size_t first = 0, end = 1; first < masks->written.count; first = end++) {
        while (end < masks->written.count && places[end] == places[end - 1] + 1) end++;
        device->ops->upload(device->backend,
                            masking->sequences->lists + range_of(masking, places[first]).first,
                            words + first * mask_words, (end - first) * mask_words * sizeof *words);
    }
}

/* Only waiting for a GPU tells when its pass ends, and would leave it idle while the masks are copied. So
 * masks that come within half of a usual step are taken to have come in time. */
static bool receive_masks(struct masking *masking, const struct mask_source *source,
                          uint64_t usual_nanoseconds, struct masks *masks, uint64_t *idle_nanoseconds,
                          struct error *err)
{
    struct device *device = masking->device;
    const bool is_busy = !device->backend->shares_host_memory &&
                         source->wait(source->context, (uint32_t)(usual_nanoseconds / 2000000));
    if (!is_busy && !device_finish(device, err)) return false;
    const uint64_t started = clock_nanoseconds();
    const bool received = source->receive(source->context, masks, err);
    *idle_nanoseconds = is_busy ? 0 : clock_nanoseconds() - started;
    return received;
}

bool masking_run(struct masking *masking, struct pass *pass, const struct mask_source *source,
                 uint64_t usual_nanoseconds, uint64_t *idle_nanoseconds, struct error *err)
{
    const uint32_t rows = masking->sample_count;
    masking->sample_count = 0;
    *idle_nanoseconds = 0;
    if (rows == 0) {
        pass_run(pass, masking->sequences);
        return true;
    }
    pass_begin(pass, masking->sequences);
    struct masks masks;
    if (!receive_masks(masking, source, usual_nanoseconds, &masks, idle_nanoseconds, err) ||
        !masks_check(&masks, rows, masking->limits, masking->filled, err)) {
        pass_abandon(pass);
        return false;
    }
    write_masks(masking, &masks);
    for (uint32_t i = 0; i < rows; i++)
        if (masks.places.items[i] != NO_MASK)
            pass_constrain(pass, masking->samples[i], range_of(masking, masks.places.items[i]));
    pass_end(pass);
    return true;
}
