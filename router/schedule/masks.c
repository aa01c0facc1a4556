/* Works out the masks of the oldest open step, while the workers run its pass. */
#include "common/memory.h"
#include "common/numbers.h"
#include "router/schedule/state.h"

static uint32_t mask_words(const struct scheduler *scheduler)
{
    return DIVIDE_UP(scheduler->capacity.vocabulary_size, MASK_WORD_IDS);
}

void reset_masks(struct scheduler *scheduler)
{
    struct masking *masking = &scheduler->masking;
    mask_table_destroy(masking->table);
    masking->table = mask_table_create(scheduler->capacity.mask_places, mask_words(scheduler));
}

void free_masks(struct scheduler *scheduler)
{
    struct masking *masking = &scheduler->masking;
    mask_table_destroy(masking->table);
    id_list_free(&masking->places);
    id_list_free(&masking->written);
    id_list_free(&masking->words);
}

/* Requests' shares add up, so one caller's many costly grammars would hold all others' steps up. They have
 * one share together too, with those whose cost is not known yet. NULL for a sequence that has no part in it.
 */
static struct mask_share *tenant_share(const struct scheduler *scheduler, const struct sequence *sequence)
{
    const struct mask_share *own = &sequence->job->party->masks;
    const bool may_be_costly = mask_share_is_costly(own) || own->worked_step == 0;
    return is_shared(scheduler) && may_be_costly ? &sequence->job->tenant->masks : NULL;
}

bool next_row_is_turned_away(struct scheduler *scheduler, const struct sequence *sequence)
{
    struct mask_grants *grants = &scheduler->masking.grants;
    const struct mask_share *joint = tenant_share(scheduler, sequence);
    if (!mask_share_sits_out(&sequence->job->party->masks, grants) &&
        !(joint && mask_share_sits_out(joint, grants)))
        return false;
    const uint32_t position = sequence_run_start(sequence);
    const struct row_range wanted = sequence_wanted_rows(sequence);
    return row_is_masked(sequence, position) && position >= wanted.first && position < wanted.end;
}

uint32_t affordable_masks(struct scheduler *scheduler, const struct sequence *sequence,
                          const struct step_budget *budget)
{
    if (!sequence->cursor) return 0;
    const uint32_t left = mask_share_rows_left(&sequence->job->party->masks, &scheduler->masking.grants);
    struct mask_share *joint = tenant_share(scheduler, sequence);
    const uint32_t joint_left = joint ? mask_share_rows_left(joint, &scheduler->masking.grants) : left;
    return MIN(MIN(left, joint_left), budget->masks);
}

void take_masks(const struct scheduler *scheduler, const struct sequence *sequence, uint32_t rows,
                struct step_budget *budget)
{
    if (rows == 0) return;
    mask_share_take_rows(&sequence->job->party->masks, rows);
    struct mask_share *joint = tenant_share(scheduler, sequence);
    if (joint) mask_share_take_rows(joint, rows);
    budget->masks -= rows;
}

static bool awaits_draft(const struct planned *work)
{
    return work->masked_rows > 0 && work->draft_tokens > 0 && !work->guessed;
}

enum mask_state first_mask_state(const struct step *step)
{
    enum mask_state state = MASKS_NONE_OWED;
    for (const struct planned *work = step->planned; work < step->planned + step->planned_count; work++) {
        if (awaits_draft(work)) return MASKS_AWAIT_DRAFTS;
        if (work->masked_rows > 0) state = MASKS_OWED;
    }
    return state;
}

static uint64_t oldest_step_number(const struct scheduler *scheduler)
{
    return scheduler->step - scheduler->open_steps;
}

static bool drafts_fit(const struct scheduler *scheduler, const Lockstep__Worker__V1__Drafts *drafts)
{
    const struct step *step = &scheduler->steps[0];
    if (step->masks != MASKS_AWAIT_DRAFTS || drafts->step != oldest_step_number(scheduler)) return false;
    size_t works = 0, ids = 0;
    for (const struct planned *work = step->planned; work < step->planned + step->planned_count; work++) {
        if (!awaits_draft(work)) continue;
        if (works == drafts->n_counts || drafts->counts[works] > work->draft_tokens) return false;
        ids += drafts->counts[works++];
    }
    for (size_t i = 0; i < drafts->n_ids; i++)
        if (drafts->ids[i] >= scheduler->capacity.vocabulary_size) return false;
    return works == drafts->n_counts && ids == drafts->n_ids;
}

bool scheduler_take_drafts(struct scheduler *scheduler, const Lockstep__Worker__V1__Drafts *drafts,
                           struct error *err)
{
    if (!drafts_fit(scheduler, drafts))
        return error_set(err, ERROR_INTERNAL, "drafts: they do not fit the plan");
    struct step *step = &scheduler->steps[0];
    size_t works = 0, ids = 0;
    for (struct planned *work = step->planned; work < step->planned + step->planned_count; work++) {
        if (!awaits_draft(work)) continue;
        work->draft_tokens = drafts->counts[works++];
        for (uint32_t i = 0; i < work->draft_tokens; i++) work->guess->ids[i] = drafts->ids[ids++];
    }
    step->masks = MASKS_OWED;
    return true;
}

/* Gives the next row the mask of the cursor's place. */
static bool add_mask(struct scheduler *scheduler, struct cursor *cursor)
{
    struct masking *masking = &scheduler->masking;
    struct id_list *words = &masking->words;
    RESERVE(words->ids, words->capacity, words->count + mask_words(scheduler));
    uint32_t *mask = words->ids + words->count, place;
    if (!cursor_fill_mask(cursor, mask)) return false;
    if (!mask_table_find(masking->table, mask, &place)) {
        id_list_push(&masking->written, place);
        words->count += mask_words(scheduler);
    }
    id_list_push(&masking->places, place);
    return true;
}

/* Masks rows until the grammar ends or fails. A scored item then goes on freely, unless it failed. An output
 * must not: but as the draft that leads there may be rejected, the failure waits until that row is taken. */
static void mask_rows(struct scheduler *scheduler, struct planned *work)
{
    struct sequence *sequence = work->sequence;
    struct cursor *cursor = sequence->cursor;
    struct mask_share *share = &sequence->job->party->masks, *joint = tenant_share(scheduler, sequence);
    const uint64_t step = oldest_step_number(scheduler);
    const uint32_t end = work->first + work->count;
    for (uint32_t position = end - work->masked_rows; position < end + work->draft_tokens; position++) {
        work->put_off = mask_share_is_spent(share, step) || (joint && mask_share_is_spent(joint, step));
        if (work->put_off) {
            work->barred_token = position + 1;
            break;
        }
        const bool within = position < end ? cursor_seek(cursor, sequence_output(sequence, position + 1))
                                           : cursor_try(cursor, work->guess->ids[position - end]);
        const bool masked = within && add_mask(scheduler, cursor);
        const uint64_t cost = cursor_take_work(cursor);
        mask_share_charge(share, &scheduler->masking.grants, step, cost);
        if (joint) mask_share_charge(joint, &scheduler->masking.grants, step, cost);
        if (masked) continue;
        if (within || work->draws) work->barred_token = position + 1;
        break;
    }
    cursor_rewind(cursor);
}

const Lockstep__Worker__V1__Masks *scheduler_masks(struct scheduler *scheduler, struct span *words)
{
    struct step *step = &scheduler->steps[0];
    if (step->masks != MASKS_OWED) return NULL;
    step->masks = MASKS_NONE_OWED;
    struct masking *masking = &scheduler->masking;
    masking->places.count = masking->written.count = masking->words.count = 0;
    for (struct planned *work = step->planned; work < step->planned + step->planned_count; work++) {
        if (work->masked_rows == 0) continue;
        const size_t end = masking->places.count + work->masked_rows + work->draft_tokens;
        if (work->sequence) mask_rows(scheduler, work);
        while (masking->places.count < end) id_list_push(&masking->places, NO_MASK);
    }

    Lockstep__Worker__V1__Masks *message = &masking->message;
    lockstep__worker__v1__masks__init(message);
    message->step = oldest_step_number(scheduler);
    message->n_written = masking->written.count;
    message->written = masking->written.ids;
    message->n_places = masking->places.count;
    message->places = masking->places.ids;
    *words = (struct span){(const char *)masking->words.ids, masking->words.count * sizeof(uint32_t)};
    return message;
}
