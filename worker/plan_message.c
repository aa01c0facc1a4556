#include "worker/plan_message.h"

#include "common/message.h"
#include "common/work_row.h"
#include "lockstep/worker/v1/step.pb-c.h"

static const struct sequence_settings *convert_sequence(const Lockstep__Worker__V1__Sequence *message,
                                                        struct arena *arena)
{
    struct sequence_settings *settings = ARENA_NEW(arena, struct sequence_settings);
    *settings = (struct sequence_settings){
        .prompt_tokens = message->prompt_tokens,
        .choice = message->choice,
        .seed = message->seed,
        .bias_ids = {message->bias_ids, message->n_bias_ids},
        .bias_values = message->bias_values,
        .ending_ids = {message->ending_ids, message->n_ending_ids},
        .allowed_mask = {message->allowed_mask, message->n_allowed_mask},
        .bad_words = {message->bad_words, message->n_bad_words},
        .selected_ids = {message->selected_ids, message->n_selected_ids},
        .mode = message->mode,
        .top = message->top,
        .numbers_from = message->numbers_from,
        .adapter = message->adapter,
        .state = message->state,
        .whole_row = message->whole_row,
        .routed_experts = message->routed_experts,
    };
    memcpy(&settings->sampling, message->sampling.data, sizeof settings->sampling);
    return settings;
}

/* How much of a plan's lists its work has taken so far. */
struct reader {
    const Lockstep__Worker__V1__Plan *message;
    struct arena *arena;
    size_t ids, opened, selected_ids;
};

static bool take_ids(struct reader *reader, uint32_t count, struct word_list *list, struct error *err)
{
    if (count > reader->message->n_ids - reader->ids) return error_set(err, ERROR_INVALID, "ids: too few");
    *list = (struct word_list){count ? reader->message->ids + reader->ids : NULL, count};
    reader->ids += count;
    return true;
}

static bool take_sequence(struct reader *reader, struct work *work, struct error *err)
{
    if (reader->opened == reader->message->n_opened) return error_set(err, ERROR_INVALID, "opened: too few");
    const Lockstep__Worker__V1__Sequence *message = reader->message->opened[reader->opened++];
    if (message->n_bias_ids != message->n_bias_values)
        return error_set(err, ERROR_INVALID, "bias_values: must be as many as bias_ids");
    if (message->sampling.len != sizeof(struct sampling))
        return error_set(err, ERROR_INVALID, "sampling: has the wrong size");
    work->open = convert_sequence(message, reader->arena);
    return true;
}

static bool take_selected_ids(struct reader *reader, struct work *work, struct error *err)
{
    if (work->reported > reader->message->n_selected_ids - reader->selected_ids)
        return error_set(err, ERROR_INVALID, "selected_ids: must have one list for each reported row");
    if (work->reported == 0) return true;
    struct word_list *lists = ARENA_ARRAY(reader->arena, struct word_list, work->reported);
    for (size_t i = 0; i < work->reported; i++) {
        const Lockstep__Worker__V1__Ids *message = reader->message->selected_ids[reader->selected_ids++];
        lists[i] = (struct word_list){message->ids, message->n_ids};
    }
    work->selected_ids = lists;
    return true;
}

static bool convert_work(struct reader *reader, const struct work_row *row, struct work *work,
                         struct error *err)
{
    *work = (struct work){
        .slot = row->slot,
        .first = row->first,
        .count = row->count,
        .reported = row->reported,
        .draft_limit = row->draft_limit,
        .draft_usual = row->draft_usual,
        .masked = row->flags & WORK_MASKED,
    };
    return take_ids(reader, row->token_count, &work->tokens, err) &&
           take_ids(reader, row->page_count, &work->blocks, err) &&
           take_ids(reader, row->draft_count, &work->draft, err) &&
           (!(row->flags & WORK_OPENS) || take_sequence(reader, work, err)) &&
           (!(row->flags & WORK_SELECTS) || take_selected_ids(reader, work, err));
}

static bool convert_all_work(const Lockstep__Worker__V1__Plan *message, struct arena *arena,
                             struct plan *plan, struct error *err)
{
    const struct work_row *rows = (const struct work_row *)message->work.data; /* The arena aligns it. */
    const size_t count = message->work.len / sizeof *rows;
    if (message->work.len % sizeof *rows != 0)
        return error_set(err, ERROR_INVALID, "work: ends within a row");
    struct reader reader = {.message = message, .arena = arena};
    struct work *work = ARENA_ARRAY(arena, struct work, count);
    for (size_t i = 0; i < count; i++)
        if (!convert_work(&reader, &rows[i], &work[i], err)) return error_prefix(err, "work[%zu]", i);
    if (reader.ids < message->n_ids || reader.opened < message->n_opened ||
        reader.selected_ids < message->n_selected_ids)
        return error_set(err, ERROR_INVALID, "work: leaves ids or sequences over");
    plan->work = work;
    plan->work_count = count;
    return true;
}

static const struct block_copy *convert_copies(Lockstep__Worker__V1__BlockCopy *const *messages, size_t count,
                                               struct arena *arena)
{
    struct block_copy *copies = ARENA_ARRAY(arena, struct block_copy, count);
    for (size_t i = 0; i < count; i++) copies[i] = (struct block_copy){messages[i]->from, messages[i]->to};
    return copies;
}

static const struct snapshot *convert_snapshots(Lockstep__Worker__V1__Snapshot *const *messages, size_t count,
                                                struct arena *arena)
{
    struct snapshot *snapshots = ARENA_ARRAY(arena, struct snapshot, count);
    for (size_t i = 0; i < count; i++)
        snapshots[i] = (struct snapshot){messages[i]->slot, messages[i]->positions, messages[i]->state};
    return snapshots;
}

bool plan_unpack(struct span bytes, struct arena *arena, uint64_t *step, struct plan *plan, struct error *err)
{
    const Lockstep__Worker__V1__Plan *message =
        message_unpack(&lockstep__worker__v1__plan__descriptor, bytes, arena, err);
    if (!message) return false;
    *step = message->step;
    *plan = (struct plan){
        .copies = convert_copies(message->copies, message->n_copies, arena),
        .copy_count = message->n_copies,
        .state_copies = convert_copies(message->state_copies, message->n_state_copies, arena),
        .state_copy_count = message->n_state_copies,
        .snapshots = convert_snapshots(message->snapshots, message->n_snapshots, arena),
        .snapshot_count = message->n_snapshots,
    };
    return convert_all_work(message, arena, plan, err);
}

/* ZeroMQ leaves a small frame wherever it lay in the stream. */
static struct word_list aligned_words(struct span bytes, struct arena *arena)
{
    const size_t count = bytes.size / sizeof(uint32_t);
    if (count == 0) return (struct word_list){0};
    if ((uintptr_t)bytes.data % _Alignof(uint32_t) == 0)
        return (struct word_list){(const uint32_t *)bytes.data, count};
    return (struct word_list){memcpy(ARENA_ARRAY(arena, uint32_t, count), bytes.data, bytes.size), count};
}

bool masks_unpack(struct span bytes, struct span words, struct arena *arena, uint64_t *step,
                  struct masks *masks, struct error *err)
{
    const Lockstep__Worker__V1__Masks *message =
        message_unpack(&lockstep__worker__v1__masks__descriptor, bytes, arena, err);
    if (!message) return false;
    if (words.size % sizeof(uint32_t) != 0)
        return error_set(err, ERROR_INVALID, "written: the masks end within a word");
    *step = message->step;
    *masks = (struct masks){.written = {message->written, message->n_written},
                            .places = {message->places, message->n_places},
                            .words = aligned_words(words, arena)};
    return true;
}
