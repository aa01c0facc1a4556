#include "worker/step/sequences.h"

#include "common/bounds.h"
#include "common/check.h"
#include "common/numbers.h"

enum {
    /* All of a slot's lists but its mask. */
    BOUNDED_LIST_WORDS =
        2 * MAX_BIASED_IDS + MAX_STOP_IDS + MAX_EOS_IDS + MAX_BAD_WORD_TOKENS + MAX_SELECTED_IDS,
    UPDATES_PER_LAUNCH = 16384,
};

static struct id_list fixed_list(struct arena *arena, size_t capacity)
{
    return (struct id_list){.ids = ARENA_ARRAY(arena, uint32_t, capacity), .capacity = capacity};
}

/* Both tables share one allocation, so that one launch updates them. */
static bool create_tables(struct sequences *sequences, const struct step_limits *limits, struct error *err)
{
    struct sequence_tables *tables = &sequences->tables;
    tables->token_stride = limits->context_tokens + 1; /* The last position draws one more. */
    sequences->table_blocks = DIVIDE_UP(limits->context_tokens, TOKENS_PER_BLOCK);
    tables->block_stride = sequences->table_blocks * cache_block_pages(limits->cache);
    const size_t words = (size_t)limits->slots * (tables->token_stride + tables->block_stride);
    if (words >= UINT32_MAX)
        return error_set(err, ERROR_INVALID,
                         "--max-sequences: %u sequences of %u tokens are too many; lower it or --max-context",
                         limits->slots, limits->context_tokens);
    tables->tokens = device_allocate(sequences->device, words, sizeof(uint32_t));
    if (!device_finish(sequences->device, err)) return false;
    tables->blocks = tables->tokens + (size_t)limits->slots * tables->token_stride;
    return true;
}

struct sequences *sequences_create(struct device *device, const struct step_limits *limits, struct error *err)
{
    struct arena *arena = &device->arena;
    struct sequences *sequences = ARENA_NEW(arena, struct sequences);
    sequences->device = device;
    sequences->limits = limits;
    sequences->slot_count = limits->slots;
    sequences->slot_list_words = BOUNDED_LIST_WORDS + limits_mask_words(limits);
    if (!create_tables(sequences, limits, err)) return NULL;

    const size_t block_stride = sequences->table_blocks;
    uint32_t *blocks = ARENA_ARRAY(arena, uint32_t, block_stride * limits->slots);
    sequences->slots = ARENA_ARRAY(arena, struct sequence, limits->slots);
    for (uint32_t slot = 0; slot < limits->slots; slot++)
        sequences->slots[slot].blocks = blocks + slot * block_stride;

    /* Every selected id takes a word of the report, which so bounds the plan's lists. */
    sequences->slot_lists = fixed_list(arena, sequences->slot_list_words);
    sequences->plan_lists = fixed_list(arena, limits->report_words);
    sequences->first_mask_word = limits->slots * sequences->slot_list_words + limits->report_words;
    const size_t mask_words = (size_t)limits->mask_places * limits_mask_words(limits);
    sequences->lists = device_allocate(device, sequences->first_mask_word + mask_words, sizeof(uint32_t));
    sequences->updates = ARENA_ARRAY(arena, struct word_update, UPDATES_PER_LAUNCH);
    sequences->device_updates = device_allocate(device, UPDATES_PER_LAUNCH, sizeof(struct word_update));
    return sequences;
}

/* ---- Lists */

/* `base` is the word of the device's lists where `pending` will go. */
static struct list_range add_list(struct id_list *pending, uint32_t base, const void *words, size_t count)
{
    CHECK(count <= pending->capacity - pending->count);
    const struct list_range range = {base + (uint32_t)pending->count, (uint32_t)count};
    if (count) memcpy(pending->ids + pending->count, words, count * sizeof(uint32_t));
    pending->count += count;
    return range;
}

static void send_lists(struct sequences *sequences, struct id_list *pending, uint32_t base)
{
    device_send(sequences->device, sequences->lists + base, pending->ids, pending->count * sizeof(uint32_t));
    pending->count = 0;
}

void sequences_select_ids(struct sequences *sequences, struct sample_row *row, struct word_list ids)
{
    const uint32_t base = sequences->slot_count * sequences->slot_list_words;
    row->selected_first = add_list(&sequences->plan_lists, base, ids.items, ids.count).first;
    row->shape.selected = (uint32_t)ids.count;
}

void sequences_send_selected_ids(struct sequences *sequences)
{
    send_lists(sequences, &sequences->plan_lists, sequences->slot_count * sequences->slot_list_words);
}

static void open_sequence(struct sequences *sequences, uint32_t slot,
                          const struct sequence_settings *settings)
{
    const struct report_shape shape = settings_shape(settings, sequences->limits);
    struct sample_row row = {
        .slot = slot,
        .prompt_tokens = settings->prompt_tokens,
        .seed_low = (uint32_t)settings->seed,
        .seed_high = (uint32_t)(settings->seed >> 32),
        .choice = settings->choice,
        .sampling = settings->sampling,
        .mode = settings->mode,
        .shape = {.top = shape.top, .selected = shape.selected, .whole = shape.whole},
    };
    struct id_list *lists = &sequences->slot_lists;
    const uint32_t base = slot * sequences->slot_list_words;
    row.bias_ids = add_list(lists, base, settings->bias_ids.items, settings->bias_ids.count);
    row.bias_values = add_list(lists, base, settings->bias_values, settings->bias_ids.count);
    row.ending_ids = add_list(lists, base, settings->ending_ids.items, settings->ending_ids.count);
    row.allowed_mask = add_list(lists, base, settings->allowed_mask.items, settings->allowed_mask.count);
    row.bad_words = add_list(lists, base, settings->bad_words.items, settings->bad_words.count);
    row.selected_first = add_list(lists, base, settings->selected_ids.items, row.shape.selected).first;
    send_lists(sequences, lists, base);

    struct sequence *sequence = &sequences->slots[slot];
    *sequence = (struct sequence){.open = true,
                                  .blocks = sequence->blocks,
                                  .numbers_from = settings->numbers_from,
                                  .adapter = settings->adapter,
                                  .shape = shape,
                                  .sampler = row};
}

struct sample_row sequences_sample_row(const struct sequences *sequences, uint32_t slot, uint32_t position)
{
    struct sample_row row = sequences->slots[slot].sampler;
    row.position = position;
    if (position + 1 < row.prompt_tokens) {
        row.sampling = NEUTRAL_SAMPLING;
        row.bias_ids.count = row.bias_values.count = row.ending_ids.count = 0;
        row.allowed_mask.count = row.bad_words.count = 0;
    }
    return row;
}

/* ---- Tables */

static void launch_updates(struct sequences *sequences)
{
    if (sequences->update_count == 0) return;
    struct device *device = sequences->device;
    const struct update_args args = {sequences->tables.tokens, sequences->device_updates,
                                     sequences->update_count};
    device_send(device, sequences->device_updates, sequences->updates,
                args.count * sizeof(struct word_update));
    device->ops->update(device->backend, &args);
    sequences->update_count = 0;
}

static void write_words(struct sequences *sequences, uint32_t first_index, struct word_list words)
{
    for (uint32_t i = 0; i < words.count; i++) {
        if (sequences->update_count == UPDATES_PER_LAUNCH) launch_updates(sequences);
        sequences->updates[sequences->update_count++] = (struct word_update){first_index + i, words.items[i]};
    }
}

/* Passed blocks keep whatever sliding pages the slot had before, which no kernel reads. */
static void append_blocks(struct sequences *sequences, const struct work *work)
{
    struct sequence *sequence = &sequences->slots[work->slot];
    const struct sequence_tables *tables = &sequences->tables;
    const struct cache_shape shape = sequences->limits->cache;
    const uint32_t first_index =
        sequences->slot_count * tables->token_stride + work->slot * tables->block_stride;
    const uint32_t passed = cache_passed_blocks(shape, work->first);
    if (shape.full_pages == 0) sequence->block_count = MAX(sequence->block_count, passed);
    for (size_t taken = 0; taken < work->blocks.count; sequence->block_count++) {
        const uint32_t block = sequence->block_count;
        const uint32_t pages = block < passed ? shape.full_pages : cache_block_pages(shape);
        sequence->blocks[block] = work->blocks.items[taken];
        for (uint32_t table = 0; table < pages; table++)
            write_words(sequences, first_index + table * sequences->table_blocks + block,
                        (struct word_list){&work->blocks.items[taken++], 1});
    }
}

static void apply_work(struct sequences *sequences, const struct work *work)
{
    if (work->open) open_sequence(sequences, work->slot, work->open);
    struct sequence *sequence = &sequences->slots[work->slot];
    const uint32_t tokens = work->slot * sequences->tables.token_stride;

    write_words(sequences, tokens + sequence->token_count, work->tokens);
    sequence->token_count += (uint32_t)work->tokens.count;
    write_words(sequences, tokens + sequence->token_count, work->draft);
    append_blocks(sequences, work);
}

void sequences_apply(struct sequences *sequences, const struct plan *plan)
{
    for (size_t i = 0; i < plan->work_count; i++) apply_work(sequences, &plan->work[i]);
    launch_updates(sequences);
}
