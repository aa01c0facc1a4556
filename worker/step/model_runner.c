#include "worker/step/model_runner.h"

#include "common/check.h"
#include "common/clock.h"
#include "common/numbers.h"
#include "worker/step/masking.h"
#include "worker/step/paging.h"
#include "worker/step/pass.h"
#include "worker/step/plan_check.h"
#include "worker/step/routed.h"

enum { LEAST_REPORT_WORDS = 2 << 20 };

/* Where a work's rows lie among the reports. */
struct placement {
    uint32_t first_word;
    uint32_t reported_words; /* Of the rows that are sent whatever is accepted. */
    uint32_t bare_rows;      /* The first of those, which have no numbers. The host writes them. */
    uint32_t row_words;      /* Of the row that draws, and of each draft's. 0 if the work draws nothing. */
};

struct model_runner {
    struct device *device;
    struct step_limits limits;
    struct kv_cache cache;
    struct decoder *decoder;
    struct sequences *sequences; /* NULL until the cache has been laid out. */
    struct masking *masking;     /* The same. */
    struct pass *pass;
    struct routed *routed;
    struct drafter *drafter; /* May be NULL. */
    uint64_t last_verify_nanoseconds;

    /* A count of accepted tokens for each slot, then the reports, so that one download brings both. */
    uint32_t *device_output, *output;
    uint32_t first_report_word;
    bool has_opened_states;

    /* Each has room for every slot. */
    struct draft_request *requests;
    struct outcome *outcomes;
    struct placement *placements;
};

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

static bool drafter_has_cache(const struct model_runner *runner)
{
    return runner->drafter && runner->drafter->cache;
}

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

/* ---- Drafting */

static void make_copies(struct model_runner *runner, const struct plan *plan)
{
    for (size_t i = 0; i < plan->copy_count; i++) {
        cache_copy_page(&runner->cache.pages, runner->device, plan->copies[i].from, plan->copies[i].to);
        if (drafter_has_cache(runner)) runner->drafter->follow_copy(runner->drafter, plan->copies[i]);
    }
    for (size_t i = 0; i < plan->state_copy_count; i++)
        state_cache_copy(runner->cache.states, plan->state_copies[i].from, plan->state_copies[i].to);
}

static bool wants_draft(const struct model_runner *runner, const struct work *work)
{
    return runner->drafter && work->draft.count == 0 && work->draft_limit > 0;
}

/* Sets each outcome's `drafted`, and returns the drafter's passes. */
static uint32_t draft(struct model_runner *runner, const struct plan *plan)
{
    struct drafter *drafter = runner->drafter;
    uint32_t count = 0;
    for (size_t i = 0; i < plan->work_count; i++) {
        const struct work *work = &plan->work[i];
        const uint32_t end = work->first + work->count;
        if (drafter_has_cache(runner))
            drafter->invalidate(drafter, runner->sequences, work, end + work_most_drafts(work));
        if (wants_draft(runner, work))
            runner->requests[count++] = (struct draft_request){.slot = work->slot,
                                                               .first = work->first,
                                                               .position = end - 1,
                                                               .limit = work->draft_limit,
                                                               .usual = work->draft_usual};
    }
    const uint32_t passes = count ? drafter->draft(drafter, runner->sequences, runner->requests, count) : 0;
    const struct draft_request *request = runner->requests;
    for (size_t i = 0; i < plan->work_count; i++) {
        const struct work *work = &plan->work[i];
        const uint32_t drafted =
            wants_draft(runner, work) ? (request++)->drafted : (uint32_t)work->draft.count;
        runner->outcomes[i] = (struct outcome){.drafted = drafted};
    }
    return passes;
}

/* ---- Verifying */

/* Adds the work's rows to the pass. Its reports begin at `*words`, which moves past them. */
static struct placement add_work(struct model_runner *runner, const struct work *work, uint32_t drafted,
                                 uint32_t *words)
{
    const uint32_t end = work->first + work->count;
    const struct sequence *sequence = &runner->sequences->slots[work->slot];
    const uint32_t last_token = sequence->token_count - 1;
    const uint32_t first_masked = work->reported - work_masked_rows(work, sequence->sampler.prompt_tokens);
    struct placement placement = {.first_word = *words};
    pass_add_rows(runner->pass, work->slot, work->first, work->count + drafted);
    for (uint32_t i = 0; i < work->reported + drafted; i++) {
        struct sample_row row = sequences_sample_row(runner->sequences, work->slot, end - work->reported + i);
        const bool is_bare = row.position + 1 < sequence->numbers_from;
        if (work->selected_ids && !is_bare)
            sequences_select_ids(runner->sequences, &row, work->selected_ids[i]);
        row.task = row.position < last_token ? SAMPLE_KNOWN : SAMPLE_DRAW;
        row.report_first = *words;
        placement.bare_rows += is_bare;
        if (!is_bare) {
            const uint32_t sample = pass_add_sample(runner->pass, &row);
            if (work->masked && i >= first_masked) masking_add(runner->masking, sample);
        }
        const uint32_t number_words = is_bare ? REPORT_HEADER_WORDS : report_words(row.shape),
                       row_words = number_words + sequence->shape.routed;
        if (sequence->shape.routed)
            routed_add(runner->routed, pass_want_row(runner->pass, row.position), *words + number_words);
        if (row.position == last_token) {
            placement.row_words = row_words;
            pass_add_span(runner->pass,
                          (struct draft_span){row.slot, row.position, *words, placement.row_words, drafted});
        }
        *words += row_words;
        if (i < work->reported) placement.reported_words += row_words;
    }
    return placement;
}

/* For the rows that were added last. The work's snapshots begin at `*next`, which moves past them. */
static void move_state(struct model_runner *runner, const struct plan *plan, size_t index, size_t *next)
{
    const struct work *work = &plan->work[index];
    const uint32_t rows = work->count + runner->outcomes[index].drafted;
    pass_move_state(runner->pass, &runner->sequences->states->tracks[work->slot], rows,
                    work->first + work->count);
    for (; *next < plan->snapshot_count && plan->snapshots[*next].slot == work->slot; ++*next) {
        const struct snapshot snapshot = plan->snapshots[*next];
        if (snapshot.positions <= work->first + rows)
            pass_add_snapshot(runner->pass, snapshot.positions, snapshot.state);
    }
}

static bool verify(struct model_runner *runner, const struct plan *plan, uint64_t *idle_nanoseconds,
                   struct error *err)
{
    uint32_t words = 0;
    for (size_t i = 0, snapshot = 0; i < plan->work_count; i++) {
        runner->placements[i] = add_work(runner, &plan->work[i], runner->outcomes[i].drafted, &words);
        if (runner->sequences->states) move_state(runner, plan, i, &snapshot);
    }
    sequences_send_selected_ids(runner->sequences);
    if (!masking_run(runner->masking, runner->pass, plan->mask_source, runner->last_verify_nanoseconds,
                     idle_nanoseconds, err)) {
        routed_forget(runner->routed);
        return false;
    }
    struct device *device = runner->device;
    if (words)
        device->ops->download(device->backend, runner->output, runner->device_output,
                              ((size_t)runner->first_report_word + words) * sizeof(uint32_t));
    routed_download(runner->routed);
    return device_finish(device, err);
}

/* ---- Collecting */

/* Writes what no kernel does: the rows without numbers, and the routed experts. */
static void complete_reports(struct model_runner *runner, const struct plan *plan, uint32_t *reports)
{
    for (size_t i = 0; i < plan->work_count; i++) {
        const uint32_t row_words =
            REPORT_HEADER_WORDS + runner->sequences->slots[plan->work[i].slot].shape.routed;
        uint32_t *words = reports + runner->placements[i].first_word;
        for (uint32_t row = 0; row < runner->placements[i].bare_rows; row++, words += row_words)
            *(struct report_row *)words = (struct report_row){.valid = 1};
    }
    routed_write(runner->routed, reports);
}

/* FNV-1a, a word at a time, over the tokens of some rows. */
static uint64_t hash_tokens(uint64_t hash, const uint32_t *rows, uint32_t row_words, uint32_t count)
{
    for (size_t i = 0; i < count; i++)
        hash = (hash ^ ((const struct report_row *)(rows + i * row_words))->token) * 0x100000001b3;
    return hash;
}

/* Closes the gaps that the rows of rejected drafts leave, and counts the new tokens. */
static void collect(struct model_runner *runner, const struct plan *plan, struct step_result *result)
{
    const uint32_t *accepted = runner->output;
    uint32_t *reports = runner->output + runner->first_report_word;
    complete_reports(runner, plan, reports);
    size_t kept_words = 0;
    result->token_hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < plan->work_count; i++) {
        const struct placement place = runner->placements[i];
        struct outcome *outcome = &runner->outcomes[i];
        if (place.row_words) {
            outcome->accepted = *accepted++;
            CHECK(outcome->accepted <= outcome->drafted);
            runner->sequences->slots[plan->work[i].slot].token_count += outcome->accepted + 1;
            const uint32_t *drawn = reports + place.first_word + place.reported_words - place.row_words;
            result->token_hash =
                hash_tokens(result->token_hash, drawn, place.row_words, outcome->accepted + 1);
        }
        const size_t words = place.reported_words + outcome->accepted * place.row_words;
        if (kept_words < place.first_word)
            memmove(reports + kept_words, reports + place.first_word, words * sizeof *reports);
        kept_words += words;
    }
    result->outcomes = runner->outcomes;
    result->reports = (struct word_list){reports, kept_words};
}

bool model_runner_run(struct model_runner *runner, const struct plan *plan, struct step_result *result,
                      struct error *err)
{
    struct states *states = runner->sequences->states;
    if (!plan_check(plan, runner->sequences->slots, &runner->limits, err) ||
        !plan_check_states(plan, states, &runner->limits, err))
        return false;
    make_copies(runner, plan);
    sequences_apply(runner->sequences, plan);
    if (states) states_begin(states, plan);

    const uint64_t started = clock_nanoseconds();
    result->draft_passes = draft(runner, plan);
    const uint64_t drafted = clock_nanoseconds();
    uint64_t idle_nanoseconds;
    if (!masking_send_drafts(runner->masking, plan, runner->outcomes, err) ||
        !verify(runner, plan, &idle_nanoseconds, err))
        return false;
    collect(runner, plan, result);
    if (states) states_commit(states, plan, runner->outcomes);
    const bool timed_apart = result->draft_passes && runner->device->backend->shares_host_memory;
    result->draft_nanoseconds = timed_apart ? drafted - started : 0;
    result->verify_nanoseconds = clock_nanoseconds() - started - result->draft_nanoseconds - idle_nanoseconds;
    runner->last_verify_nanoseconds = result->verify_nanoseconds;
    return true;
}
