/* The part of model_runner.h that comes before the first plan: the limits, and all the memory. */
#include "common/check.h"
#include "common/numbers.h"
#include "worker/step/paging.h"
#include "worker/step/runner_parts.h"

enum { LEAST_REPORT_WORDS = 2 << 20 };

/* Any one sequence can have its largest rows with the longest draft, and every row its experts besides. */
static uint32_t report_capacity(const struct step_limits *limits)
{
    const struct report_shape largest = {MAX_TOP_LOGPROBS, MAX_SELECTED_IDS, .whole = limits_logits(limits)};
    return MAX(report_words(largest) * (MAX_DRAFT_TOKENS + 1), (uint32_t)LEAST_REPORT_WORDS) +
           limits->batch_rows * limits->routed_words;
}

static void allocate_output(struct model_runner *runner)
{
    struct device *device = runner->device;
    const struct step_limits *limits = &runner->limits;
    const size_t bytes = ((size_t)limits->slots + limits->report_words) * sizeof(uint32_t);
    runner->first_report_word = limits->slots;
    runner->device_output = device_allocate(device, bytes, 1);
    runner->output = device_allocate_staging(device, bytes);
    runner->requests = ARENA_ARRAY(&device->arena, struct draft_request, limits->slots);
    runner->outcomes = ARENA_ARRAY(&device->arena, struct outcome, limits->slots);
    runner->placements = ARENA_ARRAY(&device->arena, struct placement, limits->slots);
}

struct model_runner *model_runner_create(struct device *device, const struct model *model, uint32_t slots,
                                         uint32_t batch_rows, struct error *err)
{
    CHECK(slots > 0 && slots <= MAX_SLOTS && batch_rows > 0);
    struct model_runner *runner = ARENA_NEW(&device->arena, struct model_runner);
    runner->device = device;
    runner->limits = (struct step_limits){.vocabulary = model->spec.vocabulary,
                                          .labels = model->spec.classifier.labels,
                                          .context_tokens = model->context_tokens,
                                          .slots = slots,
                                          .batch_rows = batch_rows,
                                          .routed_words = sparsity_report_words(model->sparsity)};
    runner->limits.report_words = report_capacity(&runner->limits);
    runner->limits.mask_places = masking_places(&runner->limits);
    if (!kv_cache_init(&runner->cache, device, model->cache_layers, model->spec.layer_count, err))
        return NULL;
    runner->decoder = decoder_create(device, model, PRECISION_EXACT, &runner->cache, batch_rows);
    runner->routed = routed_create(runner->decoder);
    allocate_output(runner);
    const struct pass_output output = {.reports = runner->device_output + slots,
                                       .accepted = runner->device_output,
                                       .vocabulary = spec_logits(&model->spec)};
    runner->pass = pass_create(runner->decoder, slots, output);
    return device_finish(device, err) ? runner : NULL;
}

const struct step_limits *model_runner_limits(const struct model_runner *runner)
{
    return &runner->limits;
}

struct decoder *model_runner_decoder(const struct model_runner *runner)
{
    return runner->decoder;
}

void model_runner_set_drafter(struct model_runner *runner, struct drafter *drafter)
{
    runner->drafter = drafter;
}

bool model_runner_open_adapters(struct model_runner *runner, struct lora_pool_size size, struct error *err)
{
    decoder_open_adapters(runner->decoder, size);
    runner->limits.adapter_places = size.places;
    runner->limits.holds_adapter = runner->decoder->model->adapters->pool->holds_adapter;
    return device_finish(runner->device, err);
}

/* ---- The cache */

static struct block_contents block_contents(struct model_runner *runner)
{
    const struct drafter *drafter = runner->drafter;
    return (struct block_contents){&runner->cache, drafter ? drafter->cache : NULL,
                                   drafter ? drafter->feature_bytes : 0};
}

struct cache_shape model_runner_choose_cache(struct model_runner *runner)
{
    return paging_choose(block_contents(runner), runner->limits.context_tokens);
}

bool model_runner_lay_out_cache(struct model_runner *runner, struct cache_shape shape, struct error *err)
{
    runner->limits.cache = shape;
    runner->cache.pages = paging_place(block_contents(runner), shape);
    if (!runner->sequences) {
        runner->sequences = sequences_create(runner->device, &runner->limits, err);
        if (!runner->sequences) return false;
        runner->masking = masking_create(runner->device, &runner->limits, runner->sequences);
    }
    return device_finish(runner->device, err);
}

size_t model_runner_block_bytes(const struct model_runner *runner)
{
    return runner->cache.pages.page_bytes * runner->cache.pages.tables;
}

static struct state_cache *drafter_states(const struct model_runner *runner)
{
    return drafter_has_cache(runner) ? runner->drafter->cache->states : NULL;
}

struct state_costs model_runner_state_costs(const struct model_runner *runner)
{
    const struct state_costs target = state_cache_costs(runner->cache.states),
                             drafter = state_cache_costs(drafter_states(runner));
    return (struct state_costs){target.state_bytes + drafter.state_bytes,
                                target.journal_bytes + drafter.journal_bytes};
}

bool model_runner_open_states(struct model_runner *runner, struct state_counts counts, struct error *err)
{
    struct step_limits *limits = &runner->limits;
    CHECK(counts.slots > 0 && counts.slots <= MIN(limits->slots, counts.states) &&
          counts.states <= MAX_STATES);
    runner->has_opened_states = true;
    limits->slots = counts.slots;
    limits->states = runner->cache.states ? counts.states : 0;
    if (runner->cache.states) state_cache_open(runner->cache.states, counts, limits->batch_rows);
    if (drafter_states(runner)) state_cache_open(drafter_states(runner), counts, limits->batch_rows);
    return device_finish(runner->device, err);
}

static bool allocate_pages(struct model_runner *runner, struct error *err)
{
    struct cache_pages *pages = &runner->cache.pages;
    const uint32_t count = limits_page_count(&runner->limits);
    if ((uint64_t)count * pages->places_per_page >= UINT32_MAX)
        return error_set(err, ERROR_INVALID, "--kv-cache-tokens: too many for an EAGLE head; lower it");
    pages->memory = device_allocate(runner->device, count, pages->page_bytes);
    if (drafter_has_cache(runner)) {
        runner->drafter->cache->pages = *pages;
        runner->drafter->open_cache(runner->drafter, count);
    }
    return device_finish(runner->device, err);
}

bool model_runner_open_cache(struct model_runner *runner, uint32_t block_count, struct error *err)
{
    if (!runner->sequences && !model_runner_lay_out_cache(runner, FLAT_CACHE, err)) return false;
    struct step_limits *limits = &runner->limits;
    if (!runner->has_opened_states &&
        !model_runner_open_states(runner, (struct state_counts){limits->slots, limits->slots}, err))
        return false;
    if (limits->states) runner->sequences->states = states_create(&runner->device->arena, limits);
    limits->kv_blocks = block_count;
    limits->context_tokens =
        (uint32_t)MIN(limits->context_tokens, cache_longest_sequence(limits->cache, block_count));
    if (!allocate_pages(runner, err)) return false;
    pass_record(runner->pass, runner->sequences);
    if (runner->drafter) pass_record(runner->drafter->pass, runner->sequences);
    return device_finish(runner->device, err);
}
