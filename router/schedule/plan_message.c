/* Spells the next step as a Plan. It carries only what the workers do not know yet. */
#include "common/check.h"
#include "common/message.h"
#include "common/numbers.h"
#include "router/schedule/adapter_table.h"
#include "router/schedule/state.h"

static Lockstep__Worker__V1__BlockCopy *describe_copy(uint32_t from, uint32_t to, struct arena *arena)
{
    Lockstep__Worker__V1__BlockCopy *copy =
        message_create(&lockstep__worker__v1__block_copy__descriptor, arena);
    copy->from = from;
    copy->to = to;
    return copy;
}

void add_block_copy(struct scheduler *scheduler, uint32_t from, uint32_t to)
{
    Lockstep__Worker__V1__Plan *plan = &scheduler->plan;
    /* Admission makes them, of one block for a slot at most. */
    const size_t most = (size_t)scheduler->capacity.slots * cache_block_pages(scheduler->capacity.cache);
    if (!plan->copies) plan->copies = ARENA_ARRAY(&scheduler->arena, Lockstep__Worker__V1__BlockCopy *, most);
    while (from != BLOCK_NONE) {
        plan->copies[plan->n_copies++] = describe_copy(from, to, &scheduler->arena);
        from = block_pool_next_page(scheduler->pool, from);
        to = block_pool_next_page(scheduler->pool, to);
    }
}

void add_state_copy(struct scheduler *scheduler, uint32_t from, uint32_t to)
{
    Lockstep__Worker__V1__Plan *plan = &scheduler->plan;
    if (!plan->state_copies)
        plan->state_copies =
            ARENA_ARRAY(&scheduler->arena, Lockstep__Worker__V1__BlockCopy *, scheduler->capacity.slots);
    CHECK(plan->n_state_copies < scheduler->capacity.slots);
    plan->state_copies[plan->n_state_copies++] = describe_copy(from, to, &scheduler->arena);
}

static void describe_snapshots(struct scheduler *scheduler, const struct step *step)
{
    Lockstep__Worker__V1__Plan *plan = &scheduler->plan;
    plan->snapshots = ARENA_ARRAY(&scheduler->arena, Lockstep__Worker__V1__Snapshot *, step->snapshot_count);
    for (const struct snapshot *given = step->snapshots; plan->n_snapshots < step->snapshot_count; given++) {
        Lockstep__Worker__V1__Snapshot *snapshot =
            message_create(&lockstep__worker__v1__snapshot__descriptor, &scheduler->arena);
        snapshot->slot = given->slot;
        snapshot->positions = given->positions;
        snapshot->state = given->state;
        plan->snapshots[plan->n_snapshots++] = snapshot;
    }
}

static Lockstep__Worker__V1__Sequence *describe_sequence(const struct sequence *sequence, struct arena *arena)
{
    const struct request *request = sequence->job->request;
    Lockstep__Worker__V1__Sequence *open = message_create(&lockstep__worker__v1__sequence__descriptor, arena);
    open->prompt_tokens = request->prompt.count;
    open->seed = request->seed;
    open->choice = sequence->draws ? request->branches[sequence->number].index : 0;
    open->n_bias_ids = open->n_bias_values = request->bias_ids.count;
    open->bias_ids = (uint32_t *)request->bias_ids.ids;
    open->bias_values = (float *)request->bias_values;
    open->sampling = message_bytes((struct span){(const char *)&request->sampling, sizeof request->sampling});
    open->n_ending_ids = request->ending_ids.count;
    open->ending_ids = (uint32_t *)request->ending_ids.ids;
    open->n_allowed_mask = request->allowed_mask.count;
    open->allowed_mask = (uint32_t *)request->allowed_mask.ids;
    open->n_bad_words = request->bad_words.count;
    open->bad_words = (uint32_t *)request->bad_words.ids;
    open->mode = request->logprobs.mode;
    open->top = request->logprobs.shape.top;
    open->n_selected_ids = request->logprobs.shape.selected;
    open->selected_ids = (uint32_t *)request->logprobs.selected_ids;
    open->whole_row = request->logprobs.shape.whole > 0;
    open->routed_experts = request->logprobs.shape.routed > 0;
    open->numbers_from = request->logprobs.numbers_from;
    open->adapter = sequence->job->adapter ? sequence->job->adapter->place : 0;
    open->state = sequence->state == BLOCK_NONE ? 0 : sequence->state;
    return open;
}

static bool selects_ids(const struct sequence *sequence)
{
    const struct request *request = sequence->job->request;
    return !sequence->draws && request->branch_count > 0 && request->branches[sequence->number].selected_ids;
}

static void add_opened(struct scheduler *scheduler, const struct sequence *sequence)
{
    Lockstep__Worker__V1__Plan *plan = &scheduler->plan;
    if (!plan->opened)
        plan->opened = ARENA_ARRAY(&scheduler->arena, Lockstep__Worker__V1__Sequence *,
                                   next_step(scheduler)->planned_count);
    plan->opened[plan->n_opened++] = describe_sequence(sequence, &scheduler->arena);
}

static void add_selected_ids(struct scheduler *scheduler, const struct planned *planned)
{
    Lockstep__Worker__V1__Plan *plan = &scheduler->plan;
    const struct sequence *sequence = planned->sequence;
    if (!plan->selected_ids)
        plan->selected_ids =
            ARENA_ARRAY(&scheduler->arena, Lockstep__Worker__V1__Ids *, scheduler->capacity.batch_rows);
    const uint32_t end = planned->first + planned->count;
    for (uint32_t position = end - planned->reported; position < end; position++) {
        const struct ids selected =
            request_selected_ids(sequence->job->request, sequence->number, position + 1);
        Lockstep__Worker__V1__Ids *list =
            message_create(&lockstep__worker__v1__ids__descriptor, &scheduler->arena);
        list->n_ids = position + 1 < sequence->job->request->logprobs.numbers_from ? 0 : selected.count;
        list->ids = (uint32_t *)selected.ids;
        plan->selected_ids[plan->n_selected_ids++] = list;
    }
}

static void list_pages(struct scheduler *scheduler, uint32_t block)
{
    for (uint32_t page = block; page != BLOCK_NONE; page = block_pool_next_page(scheduler->pool, page))
        id_list_push(&scheduler->ids, page);
}

/* Returns how many pages that took. */
static uint32_t describe_new_blocks(struct scheduler *scheduler, const struct planned *planned)
{
    struct sequence *sequence = planned->sequence;
    const struct prefix *prefix = &sequence->prefix;
    const struct cache_shape shape = scheduler->capacity.cache;
    const size_t ids_before = scheduler->ids.count;
    for (; sequence->sent_blocks < prefix->blocks.count; sequence->sent_blocks++) {
        const uint32_t index = sequence->sent_blocks;
        list_pages(scheduler, prefix->blocks.ids[index]);
        if (index >= cache_passed_blocks(shape, planned->first))
            list_pages(scheduler, prefix_sliding_block(prefix, index));
    }
    return (uint32_t)(scheduler->ids.count - ids_before);
}

/* Sends the tokens that the work runs, and the one that its last row describes. */
static void describe_news(struct scheduler *scheduler, const struct planned *planned, struct work_row *row)
{
    struct sequence *sequence = planned->sequence;
    const struct id_list *tokens = &sequence->tokens;
    row->token_count =
        MIN(planned->first + planned->count + 1, (uint32_t)tokens->count) - sequence->sent_tokens;
    if (row->token_count)
        id_list_append(&scheduler->ids, tokens->ids + sequence->sent_tokens, row->token_count);
    sequence->sent_tokens += row->token_count;
    row->page_count = describe_new_blocks(scheduler, planned);
}

static void describe_one(struct scheduler *scheduler, const struct planned *planned, struct work_row *row)
{
    const struct sequence *sequence = planned->sequence;
    *row = (struct work_row){
        .slot = sequence->slot,
        .first = planned->first,
        .count = planned->count,
        .reported = planned->reported,
        .flags = (sequence->sent_tokens == 0 ? WORK_OPENS : 0) | (selects_ids(sequence) ? WORK_SELECTS : 0) |
                 (planned->masked_rows > 0 ? WORK_MASKED : 0),
    };
    if (row->flags & WORK_OPENS) add_opened(scheduler, sequence);
    if (row->flags & WORK_SELECTS) add_selected_ids(scheduler, planned);
    describe_news(scheduler, planned, row);
    if (planned->guessed) {
        row->draft_count = (uint8_t)planned->draft_tokens;
        id_list_append(&scheduler->ids, planned->guess->ids, planned->draft_tokens);
    } else {
        row->draft_limit = (uint8_t)planned->draft_tokens;
        row->draft_usual = (uint8_t)planned->usual_draft_tokens;
    }
}

void describe_work(struct scheduler *scheduler)
{
    const struct step *step = next_step(scheduler);
    struct work_row *rows = scheduler->work;
    scheduler->ids.count = 0;
    for (size_t i = 0; i < step->planned_count; i++) describe_one(scheduler, &step->planned[i], &rows[i]);
    scheduler->plan.work =
        message_bytes((struct span){(const char *)rows, step->planned_count * sizeof *rows});
    scheduler->plan.ids = scheduler->ids.ids;
    scheduler->plan.n_ids = scheduler->ids.count;
    if (step->snapshot_count > 0) describe_snapshots(scheduler, step);
}
