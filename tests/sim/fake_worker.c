#include "tests/sim/fake_worker.h"

#include "common/memory.h"
#include "common/numbers.h"
#include "common/work_row.h"
#include "tests/sim/fake_states.h"
#include "tests/sim/random.h"
#include "tests/sim/require.h"
#include "worker/plan_message.h"

struct slot {
    struct id_list tokens;
    uint32_t pages[CONTEXT_BLOCKS][MAX_BLOCK_PAGES], block_count;
    uint64_t hashes[FAKE_CONTEXT];
    uint64_t seed, last_step;
    uint64_t model; /* What the weights and its adapter were when it opened. */
    uint32_t adapter;
    uint32_t choice, allowed_mask, numbers_from, prompt_tokens;
    uint32_t draft[MAX_DRAFT_TOKENS], draft_count; /* It is counted beforehand for masked work. */
    struct report_shape shape;
};

struct answer {
    Lockstep__Worker__V1__Result result;
    struct span rows;
    struct arena arena;
};

/* A plan that has come and has not run. */
struct waiting {
    struct plan plan;
    struct arena arena;
    uint64_t step; /* 0 if there is none. */
    bool owes_drafts;
};

struct place {
    uint64_t hash;       /* 0 while it is empty. */
    uint64_t used_until; /* The last plan that used it is answered once so many are. */
};

struct fake_worker {
    struct capacity capacity;
    struct random random;
    uint64_t weights;
    struct place adapters[1 + FAKE_ADAPTER_PLACES];
    uint64_t *cache; /* [page_count, TOKENS_PER_BLOCK] */
    uint32_t page_count;
    struct slot *slots;
    struct fake_states *states;
    struct id_list report;
    uint32_t step_rows, step_words;
    uint32_t *masks;         /* [mask_places]; 0 until written. */
    struct word_list places; /* Those that the step's rows have not taken yet. */
    struct waiting waiting;
    struct fake_totals totals;
    struct answer answers[MAX_OPEN_STEPS]; /* A ring. */
    uint64_t answered_steps;
};

struct fake_worker *fake_worker_create(struct capacity capacity, uint64_t seed)
{
    struct fake_worker *worker = NEW(struct fake_worker);
    worker->capacity = capacity;
    worker->random.seed = seed;
    worker->page_count = capacity.kv_blocks * cache_block_pages(capacity.cache);
    worker->cache = NEW_ARRAY(uint64_t, (size_t)worker->page_count * TOKENS_PER_BLOCK);
    worker->slots = NEW_ARRAY(struct slot, capacity.slots);
    worker->masks = NEW_ARRAY(uint32_t, capacity.mask_places);
    worker->states = fake_states_create(capacity);
    return worker;
}

void fake_worker_destroy(struct fake_worker *worker)
{
    for (uint32_t i = 0; i < worker->capacity.slots; i++) id_list_free(&worker->slots[i].tokens);
    for (size_t i = 0; i < MAX_OPEN_STEPS; i++) arena_free(&worker->answers[i].arena);
    id_list_free(&worker->report);
    arena_free(&worker->waiting.arena);
    fake_states_destroy(worker->states);
    free(worker->masks);
    free(worker->slots);
    free(worker->cache);
    free(worker);
}

void fake_worker_set_weights(struct fake_worker *worker, uint64_t hash)
{
    REQUIRE(worker->waiting.step == 0 && !fake_worker_has_result(worker));
    worker->weights = hash;
}

void fake_worker_set_adapter(struct fake_worker *worker, uint32_t place, uint64_t hash)
{
    REQUIRE(place > 0 && place <= FAKE_ADAPTER_PLACES);
    REQUIRE(hash == 0 || worker->adapters[place].hash == 0);
    REQUIRE(worker->adapters[place].used_until <= worker->answered_steps);
    worker->adapters[place].hash = hash;
}

uint64_t fake_worker_adapter(const struct fake_worker *worker, uint32_t place)
{
    return worker->adapters[place].hash;
}

static uint64_t *entry_of(struct fake_worker *worker, const struct slot *slot, uint32_t table,
                          uint32_t position)
{
    REQUIRE(position / TOKENS_PER_BLOCK < slot->block_count);
    const uint32_t page = slot->pages[position / TOKENS_PER_BLOCK][table];
    REQUIRE(page < worker->page_count);
    return &worker->cache[(size_t)page * TOKENS_PER_BLOCK + position % TOKENS_PER_BLOCK];
}

static uint64_t hash_position(struct slot *slot, uint32_t position, uint32_t token)
{
    REQUIRE(position < FAKE_CONTEXT);
    return slot->hashes[position] = mix(position ? slot->hashes[position - 1] : slot->model, token);
}

/* Writes the position's cache entries, and returns its hash. */
static uint64_t run_position(struct fake_worker *worker, struct slot *slot, uint32_t position, uint32_t token)
{
    const uint64_t hash = hash_position(slot, position, token);
    for (uint32_t table = 0; table < cache_block_pages(worker->capacity.cache); table++)
        *entry_of(worker, slot, table, position) = hash + table;
    worker->step_rows++;
    return hash;
}

/* The window is the widest that the cache's shape allows. */
static void check_entries(struct fake_worker *worker, const struct work *work)
{
    const struct slot *slot = &worker->slots[work->slot];
    const struct cache_shape shape = worker->capacity.cache;
    const uint32_t window_first = work->first - MIN(work->first, shape.window_blocks * TOKENS_PER_BLOCK);
    const uint32_t end =
        work->first + work->count + (work->masked ? slot->draft_count : work_most_drafts(work));
    for (uint32_t table = 0; table < cache_block_pages(shape); table++)
        for (uint32_t position = table < shape.full_pages ? 0 : window_first; position < end; position++)
            REQUIRE(*entry_of(worker, slot, table, position) == slot->hashes[position] + table);
}

/* Mostly follows the last token, so that outputs repeat themselves and look-up has something to find. */
static uint32_t draw(const struct slot *slot, uint64_t hash, uint32_t last_token, uint32_t mask)
{
    const uint32_t allowed = mask ? mask : slot->allowed_mask;
    const uint64_t noise = mix(mix(hash, slot->seed), slot->choice);
    uint32_t token = noise % 4 ? last_token % 5 + 1 : (uint32_t)(noise >> 8) % FAKE_VOCABULARY;
    while (!(allowed >> token & 1)) token = (token + 1) % FAKE_VOCABULARY;
    return token;
}

/* 0 for a row without one. */
static uint32_t take_mask(struct fake_worker *worker, const struct work *work, uint32_t position)
{
    if (!work->masked || position + 1 < worker->slots[work->slot].prompt_tokens) return 0;
    REQUIRE(worker->places.count-- > 0);
    const uint32_t place = *worker->places.items++;
    if (place == NO_MASK) return 0;
    REQUIRE(place < worker->capacity.mask_places && worker->masks[place] != 0);
    worker->totals.masked_rows++;
    return worker->masks[place];
}

static void report(struct fake_worker *worker, const struct slot *slot, uint64_t hash, uint32_t position,
                   const struct word_list *selected, uint32_t mask)
{
    const uint32_t token = slot->tokens.ids[position + 1];
    const bool bare = position + 1 < slot->numbers_from;
    struct report_shape shape = slot->shape;
    if (selected) shape.selected = (uint32_t)selected->count;
    if (bare) shape = (struct report_shape){.routed = shape.routed};
    const struct report_row row = {.token = token,
                                   .valid = 1,
                                   .raw = -(float)(mix(hash, token) % 4096) / 256,
                                   .rank = 1,
                                   .allowed_log_mass = (float)mask};
    uint32_t header[REPORT_HEADER_WORDS];
    memcpy(header, bare ? &(struct report_row){.valid = 1} : &row, sizeof row);
    id_list_append(&worker->report, header, REPORT_HEADER_WORDS);
    for (uint32_t i = REPORT_HEADER_WORDS; i < report_words(shape); i++)
        id_list_push(&worker->report, (uint32_t)mix(hash, i));
    worker->step_words += report_words(shape);
}

static void append_blocks(struct cache_shape shape, struct slot *slot, const struct work *work)
{
    const uint32_t first_block = work->first / TOKENS_PER_BLOCK;
    for (size_t taken = 0; taken < work->blocks.count; slot->block_count++) {
        const bool passed = slot->block_count + shape.window_blocks < first_block;
        REQUIRE(slot->block_count < CONTEXT_BLOCKS);
        for (uint32_t table = 0; table < cache_block_pages(shape); table++) {
            const bool listed = table < shape.full_pages || !passed;
            REQUIRE(!listed || taken < work->blocks.count);
            slot->pages[slot->block_count][table] = listed ? work->blocks.items[taken++] : BLOCK_NONE;
        }
    }
}

static void use_adapter(struct fake_worker *worker, struct slot *slot, bool opens)
{
    REQUIRE(slot->adapter <= FAKE_ADAPTER_PLACES);
    struct place *place = &worker->adapters[slot->adapter];
    REQUIRE(slot->adapter == 0 || place->hash != 0);
    if (opens) slot->model = worker->weights ^ place->hash;
    REQUIRE(slot->model == (worker->weights ^ place->hash));
    place->used_until = worker->totals.steps + 1;
}

static void update_slot(struct fake_worker *worker, const struct work *work, uint64_t step)
{
    REQUIRE(work->slot < worker->capacity.slots);
    struct slot *slot = &worker->slots[work->slot];
    REQUIRE(slot->last_step != step && (work->open || slot->tokens.count > 0));
    slot->last_step = step;
    if (work->open) {
        slot->tokens.count = slot->block_count = 0;
        slot->seed = work->open->seed;
        slot->choice = work->open->choice;
        slot->allowed_mask = work->open->allowed_mask.count ? work->open->allowed_mask.items[0] : UINT32_MAX;
        slot->shape = (struct report_shape){.top = work->open->top,
                                            (uint32_t)work->open->selected_ids.count,
                                            work->open->whole_row ? FAKE_VOCABULARY : 0,
                                            work->open->routed_experts ? FAKE_ROUTED_WORDS : 0};
        slot->numbers_from = work->open->numbers_from;
        slot->prompt_tokens = work->open->prompt_tokens;
        REQUIRE(slot->numbers_from <= work->open->prompt_tokens);
        slot->adapter = work->open->adapter;
        worker->totals.openings++;
    }
    use_adapter(worker, slot, work->open != NULL);
    id_list_append(&slot->tokens, work->tokens.items, work->tokens.count);
    append_blocks(worker->capacity.cache, slot, work);
    for (uint32_t position = 0; position < work->first; position++)
        hash_position(slot, position, slot->tokens.ids[position]);
    REQUIRE(!work->masked || (work->reported > 0 && work->first + work->count >= slot->prompt_tokens));
    slot->draft_count = (uint32_t)work->draft.count;
    for (uint32_t i = 0; i < slot->draft_count; i++) slot->draft[i] = work->draft.items[i];
}

/* Guesses what the model would draw without masks, and may stop early. */
static void draft_ahead(struct fake_worker *worker, const struct work *work)
{
    struct slot *slot = &worker->slots[work->slot];
    REQUIRE(work->count == 1 && work->first + 1 == slot->tokens.count);
    slot->draft_count = one_in(&worker->random, 4) ? random_between(&worker->random, 0, work->draft_limit)
                                                   : work->draft_limit;
    uint32_t token = slot->tokens.ids[work->first];
    for (uint32_t i = 0; i < slot->draft_count; i++)
        token = slot->draft[i] = draw(slot, hash_position(slot, work->first + i, token), token, 0);
}

static uint32_t count_drafted(const struct slot *slot, const struct work *work)
{
    return work->masked ? slot->draft_count : work_most_drafts(work);
}

/* Runs every draft token, as a real verify pass does, so rejected ones leave their entries behind. */
static void verify(struct fake_worker *worker, struct slot *slot, const struct work *work,
                   struct outcome *outcome)
{
    const uint32_t first = work->first + work->count;
    outcome->drafted = count_drafted(slot, work);
    for (uint32_t i = 0; i < outcome->drafted; i++) {
        const uint32_t drawn = slot->tokens.ids[slot->tokens.count - 1];
        const uint32_t token = slot->draft[i] =
            slot->draft_count ? slot->draft[i] : (drawn + one_in(&worker->random, 4)) % FAKE_VOCABULARY;
        REQUIRE(first + i + 1 < FAKE_CONTEXT);
        const uint64_t hash = run_position(worker, slot, first + i, token);
        const uint32_t mask = take_mask(worker, work, first + i);
        if (outcome->accepted < i || token != drawn) {
            worker->step_words += report_words(slot->shape);
            continue;
        }
        outcome->accepted++;
        id_list_push(&slot->tokens, draw(slot, hash, token, mask));
        report(worker, slot, hash, first + i, NULL, mask);
    }
}

static void run_work(struct fake_worker *worker, const struct work *work, struct outcome *outcome)
{
    struct slot *slot = &worker->slots[work->slot];
    const uint32_t end = work->first + work->count;
    REQUIRE(work->count > 0 && work->reported <= work->count && end <= slot->tokens.count);
    const bool draws = end == slot->tokens.count && work->reported > 0;
    REQUIRE(draws || work->draft.count + work->draft_limit == 0);
    for (uint32_t position = work->first; position < end; position++) {
        const uint64_t hash = run_position(worker, slot, position, slot->tokens.ids[position]);
        if (position < end - work->reported) continue;
        const uint32_t mask = take_mask(worker, work, position);
        if (position + 1 == slot->tokens.count)
            id_list_push(&slot->tokens, draw(slot, hash, slot->tokens.ids[position], mask));
        const uint32_t row = position - (end - work->reported);
        report(worker, slot, hash, position, work->selected_ids ? &work->selected_ids[row] : NULL, mask);
    }
    verify(worker, slot, work, outcome);
    const struct fake_rows rows = {slot->model, slot->tokens.ids, slot->draft, *outcome};
    REQUIRE(!worker->capacity.states || fake_states_run(worker->states, work, rows) == slot->hashes[end - 1]);
}

static void copy_blocks(struct fake_worker *worker, const struct plan *plan)
{
    for (size_t i = 0; i < plan->copy_count; i++) {
        const size_t from = plan->copies[i].from, to = plan->copies[i].to;
        REQUIRE(from != to && from < worker->page_count && to < worker->page_count);
        memcpy(worker->cache + to * TOKENS_PER_BLOCK, worker->cache + from * TOKENS_PER_BLOCK,
               TOKENS_PER_BLOCK * sizeof(uint64_t));
    }
    worker->totals.copies += plan->copy_count;
}

/* By way of its bytes, as a real worker gets it. */
static struct plan receive(const Lockstep__Worker__V1__Plan *message, struct arena *arena)
{
    uint8_t *bytes = ARENA_ARRAY(arena, uint8_t, protobuf_c_message_get_packed_size(&message->base));
    const struct span packed = {(const char *)bytes, protobuf_c_message_pack(&message->base, bytes)};
    uint64_t step;
    struct plan plan;
    struct error err;
    if (!plan_unpack(packed, arena, &step, &plan, &err)) ck_abort_msg("%s", err.message);
    return plan;
}

static void run_waiting(struct fake_worker *worker)
{
    struct arena arena = worker->waiting.arena;
    const struct plan plan = worker->waiting.plan;
    worker->waiting = (struct waiting){0};
    Lockstep__Worker__V1__Result result = LOCKSTEP__WORKER__V1__RESULT__INIT;
    result.n_drafted = result.n_accepted = plan.work_count;
    result.drafted = ARENA_ARRAY(&arena, uint32_t, plan.work_count);
    result.accepted = ARENA_ARRAY(&arena, uint32_t, plan.work_count);
    worker->report.count = worker->step_rows = worker->step_words = 0;
    copy_blocks(worker, &plan);
    for (size_t i = 0; i < plan.work_count; i++) {
        struct outcome outcome = {0};
        run_work(worker, &plan.work[i], &outcome);
        result.drafted[i] = outcome.drafted;
        result.accepted[i] = outcome.accepted;
        if (plan.work[i].draft_limit > result.draft_passes) result.draft_passes = plan.work[i].draft_limit;
    }
    for (size_t i = 0; i < plan.work_count; i++) check_entries(worker, &plan.work[i]);
    REQUIRE(worker->step_rows <= worker->capacity.batch_rows &&
            worker->step_words <= worker->capacity.report_words);
    REQUIRE(worker->places.count == 0);
    worker->totals.rows += worker->step_rows;
    result.verify_nanoseconds =
        1000 * (uint64_t)(random_between(&worker->random, 20, 30) + worker->step_rows);
    result.draft_nanoseconds = 3000 * (uint64_t)result.draft_passes;

    const struct span rows = arena_copy(
        &arena, (struct span){(const char *)worker->report.ids, worker->report.count * sizeof(uint32_t)});
    worker->answers[worker->totals.steps++ % MAX_OPEN_STEPS] = (struct answer){result, rows, arena};
}

void fake_worker_run(struct fake_worker *worker, const Lockstep__Worker__V1__Plan *message)
{
    struct waiting *waiting = &worker->waiting;
    REQUIRE(waiting->step == 0 && worker->totals.steps < worker->answered_steps + MAX_OPEN_STEPS);
    worker->totals.steps_ahead += worker->totals.steps > worker->answered_steps;
    waiting->step = message->step;
    waiting->plan = receive(message, &waiting->arena);
    fake_states_take_plan(worker->states, &waiting->plan);
    worker->totals.snapshots += message->n_snapshots;
    bool masked = false;
    for (size_t i = 0; i < waiting->plan.work_count; i++) {
        const struct work *work = &waiting->plan.work[i];
        update_slot(worker, work, message->step);
        masked |= work->masked;
        waiting->owes_drafts |= work_sends_draft(work);
    }
    if (!masked) run_waiting(worker);
}

static void send_drafts(struct fake_worker *worker, struct scheduler *scheduler)
{
    const struct plan *plan = &worker->waiting.plan;
    struct id_list counts = {0}, ids = {0};
    for (const struct work *work = plan->work; work < plan->work + plan->work_count; work++) {
        if (!work_sends_draft(work)) continue;
        draft_ahead(worker, work);
        id_list_push(&counts, worker->slots[work->slot].draft_count);
        id_list_append(&ids, worker->slots[work->slot].draft, worker->slots[work->slot].draft_count);
    }
    Lockstep__Worker__V1__Drafts drafts = LOCKSTEP__WORKER__V1__DRAFTS__INIT;
    drafts.step = worker->waiting.step;
    drafts.n_counts = counts.count;
    drafts.counts = counts.ids;
    drafts.n_ids = ids.count;
    drafts.ids = ids.ids;
    struct error err;
    REQUIRE(!scheduler_masks(scheduler, &(struct span){0}));
    if (!scheduler_take_drafts(scheduler, &drafts, &err)) ck_abort_msg("%s", err.message);
    worker->waiting.owes_drafts = false;
    id_list_free(&counts);
    id_list_free(&ids);
}

void fake_worker_get_masks(struct fake_worker *worker, struct scheduler *scheduler)
{
    if (worker->waiting.owes_drafts) send_drafts(worker, scheduler);
    struct span words;
    const Lockstep__Worker__V1__Masks *masks = scheduler_masks(scheduler, &words);
    REQUIRE(masks || worker->waiting.step == 0 || fake_worker_has_result(worker));
    if (!masks) return;
    REQUIRE(masks->step == worker->waiting.step && masks->n_places <= worker->capacity.mask_places &&
            words.size == masks->n_written * sizeof(uint32_t));
    for (size_t i = 0; i < masks->n_written; i++) {
        REQUIRE(masks->written[i] < worker->capacity.mask_places);
        memcpy(&worker->masks[masks->written[i]], words.data + i * sizeof(uint32_t), sizeof(uint32_t));
    }
    worker->totals.written_masks += masks->n_written;
    worker->places = (struct word_list){masks->places, masks->n_places};
    run_waiting(worker);
}

bool fake_worker_has_result(const struct fake_worker *worker)
{
    return worker->answered_steps < worker->totals.steps;
}

void fake_worker_answer(struct fake_worker *worker, struct scheduler *scheduler)
{
    REQUIRE(fake_worker_has_result(worker));
    struct answer *answer = &worker->answers[worker->answered_steps % MAX_OPEN_STEPS];
    struct error err;
    if (!scheduler_commit(scheduler, &answer->result, answer->rows, &err)) ck_abort_msg("%s", err.message);
    fake_worker_forget(worker);
}

void fake_worker_forget(struct fake_worker *worker)
{
    arena_free(&worker->answers[worker->answered_steps++ % MAX_OPEN_STEPS].arena);
}

bool fake_worker_would_run(const struct fake_worker *worker, const Lockstep__Worker__V1__Plan *message,
                           uint64_t seed)
{
    struct arena arena = {0};
    const struct plan plan = receive(message, &arena);
    bool found = false;
    for (const struct work *work = plan.work; work < plan.work + plan.work_count; work++)
        found |= (work->open ? work->open->seed : worker->slots[work->slot].seed) == seed;
    arena_free(&arena);
    return found;
}

struct fake_totals fake_worker_totals(const struct fake_worker *worker)
{
    return worker->totals;
}
