#include "worker/step/plan_check.h"

#include <math.h>

#include "common/bounds.h"
#include "common/numbers.h"
#include "common/request_fields.h"
#include "common/work_row.h"

/* A sequence once its work has been applied. Sums are wide, so that no count wraps around. */
struct prospect {
    uint64_t token_count, block_count;
    uint32_t prompt_tokens, numbers_from, mode;
    struct report_shape shape;
};

struct checker {
    const struct step_limits *limits;
    uint64_t rows, masked_rows, report_words;
    bool slot_taken[MAX_SLOTS];
    struct error *err;
};

static bool require(struct checker *checker, bool condition, const char *message)
{
    return condition || error_set(checker->err, ERROR_INVALID, "%s", message);
}

static bool check_list(struct checker *checker, const char *field, struct word_list list, size_t most_items,
                       uint32_t item_limit)
{
    if (list.count > most_items)
        return error_set(checker->err, ERROR_INVALID, "%s: %zu items, but there is room for %zu", field,
                         list.count, most_items);
    for (size_t i = 0; i < list.count; i++)
        if (list.items[i] >= item_limit)
            return error_set(checker->err, ERROR_INVALID, "%s: %u is not below %u", field, list.items[i],
                             item_limit);
    return true;
}

static bool check_ids(struct checker *checker, const char *field, struct word_list ids, size_t most_ids)
{
    return check_list(checker, field, ids, most_ids, checker->limits->vocabulary);
}

static bool check_bias(struct checker *checker, const struct sequence_settings *settings)
{
    const struct word_list ids = settings->bias_ids;
    if (!check_ids(checker, "bias_ids", ids, MAX_BIASED_IDS)) return false;
    for (size_t i = 0; i < ids.count; i++) {
        bool repeated = false;
        for (size_t earlier = 0; earlier < i; earlier++) repeated |= ids.items[earlier] == ids.items[i];
        if (!require(checker, !repeated, "bias_ids: must be distinct") ||
            !require(checker, isfinite(settings->bias_values[i]), "bias_values: must be finite"))
            return false;
    }
    return true;
}

static bool check_sampling(struct checker *checker, const struct sampling *sampling)
{
    return sampling_check(sampling, checker->err) &&
           require(checker, sampling->temperature >= LEAST_TEMPERATURE, "temperature: too near 0");
}

/* The sampler passes over any id that lies past the vocabulary. */
static bool check_removals(struct checker *checker, const struct sequence_settings *settings)
{
    return require(checker, settings->allowed_mask.count <= limits_mask_words(checker->limits),
                   "allowed_mask: longer than the vocabulary") &&
           require(checker, settings->bad_words.count <= MAX_BAD_WORD_TOKENS,
                   "bad_words: more than the limit");
}

static bool check_settings(struct checker *checker, const struct sequence_settings *settings)
{
    const bool has_arrays = settings->top || settings->selected_ids.count || settings->whole_row;
    return check_sampling(checker, &settings->sampling) && check_bias(checker, settings) &&
           check_removals(checker, settings) &&
           check_ids(checker, "ending_ids", settings->ending_ids, MAX_STOP_IDS + MAX_EOS_IDS) &&
           check_ids(checker, "selected_ids", settings->selected_ids, MAX_SELECTED_IDS) &&
           require(checker, settings->top <= MIN((uint32_t)MAX_TOP_LOGPROBS, checker->limits->vocabulary),
                   "top: more than the limit or the vocabulary") &&
           require(checker, !settings->routed_experts || checker->limits->routed_words > 0,
                   "routed_experts: the model has none") &&
           require(checker, settings->numbers_from <= settings->prompt_tokens,
                   "numbers_from: past the prompt") &&
           require(checker, settings->mode <= REPORT_TOKEN_ONLY, "mode: unknown") &&
           require(checker, settings->mode != REPORT_TOKEN_ONLY || !has_arrays, "mode: reports no values");
}

static struct prospect prospect_of(const struct checker *checker, const struct work *work,
                                   const struct sequence *sequence)
{
    const struct sequence_settings *open = work->open;
    if (open)
        return (struct prospect){work->tokens.count, 0,          open->prompt_tokens,
                                 open->numbers_from, open->mode, settings_shape(open, checker->limits)};
    return (struct prospect){sequence->token_count + work->tokens.count,
                             sequence->block_count,
                             sequence->sampler.prompt_tokens,
                             sequence->numbers_from,
                             sequence->sampler.mode,
                             sequence->shape};
}

static bool count_blocks(struct checker *checker, const struct work *work, struct prospect *prospect)
{
    const struct cache_shape shape = checker->limits->cache;
    const uint64_t whole_from = MAX(cache_passed_blocks(shape, work->first), prospect->block_count);
    const uint64_t passed_pages = (whole_from - prospect->block_count) * shape.full_pages;
    const uint64_t whole_pages = work->blocks.count - passed_pages;
    prospect->block_count = whole_from + whole_pages / cache_block_pages(shape);
    return require(checker, passed_pages <= work->blocks.count && whole_pages % cache_block_pages(shape) == 0,
                   "blocks: the pages end within a block");
}

static bool check_additions(struct checker *checker, const struct work *work, const struct prospect *prospect)
{
    const struct step_limits *limits = checker->limits;
    return require(checker, prospect->token_count <= limits->context_tokens + 1,
                   "tokens: past the context") &&
           require(checker, prospect->block_count <= DIVIDE_UP(limits->context_tokens, TOKENS_PER_BLOCK),
                   "blocks: past the context") &&
           check_ids(checker, "tokens", work->tokens, SIZE_MAX) &&
           check_ids(checker, "draft", work->draft, MAX_DRAFT_TOKENS) &&
           check_list(checker, "blocks", work->blocks, SIZE_MAX, limits_page_count(limits)) &&
           require(checker, work->draft_limit <= MAX_DRAFT_TOKENS, "draft_limit: more than the limit");
}

static bool check_positions(struct checker *checker, const struct work *work, const struct prospect *prospect)
{
    const uint32_t drafts = work_most_drafts(work);
    const uint64_t end = (uint64_t)work->first + work->count;
    const bool draws = work->reported > 0 && end == prospect->token_count;
    checker->rows += (uint64_t)work->count + drafts;
    return require(checker, work->count > 0, "count: must be at least 1") &&
           require(checker, work->reported <= work->count, "reported: more than count") &&
           require(checker, end <= prospect->token_count, "count: past the sequence's tokens") &&
           require(checker, end + drafts <= checker->limits->context_tokens, "count: past the context") &&
           require(checker, end + drafts <= prospect->block_count * TOKENS_PER_BLOCK,
                   "blocks: do not cover the positions") &&
           require(checker, draws || drafts == 0, "draft: only for work that draws") &&
           require(checker, !draws || end >= prospect->prompt_tokens, "reported: draws within the prompt") &&
           require(checker, checker->rows <= checker->limits->batch_rows,
                   "count: more rows than a batch holds");
}

static bool check_reports(struct checker *checker, const struct work *work, const struct prospect *prospect)
{
    struct report_shape shape = prospect->shape;
    const uint32_t first_reported = work->first + work->count - work->reported;
    for (uint32_t row = 0; row < work->reported + work_most_drafts(work); row++) {
        if (work->selected_ids && row < work->reported) {
            if (!check_ids(checker, "selected_ids", work->selected_ids[row], MAX_SELECTED_IDS)) return false;
            shape.selected = (uint32_t)work->selected_ids[row].count;
        }
        const bool is_bare = first_reported + row + 1 < prospect->numbers_from;
        checker->report_words += is_bare ? REPORT_HEADER_WORDS + shape.routed : report_words(shape);
    }
    return require(checker,
                   !work->selected_ids ||
                       (work_most_drafts(work) == 0 && prospect->mode != REPORT_TOKEN_ONLY),
                   "selected_ids: not for work with a draft or without values") &&
           require(checker, checker->report_words <= checker->limits->report_words,
                   "reported: more words than a result holds");
}

static bool check_masked_rows(struct checker *checker, const struct work *work,
                              const struct prospect *prospect)
{
    if (!work->masked) return true;
    const uint32_t rows = work_masked_rows(work, prospect->prompt_tokens);
    checker->masked_rows += rows + work_most_drafts(work);
    return require(checker, rows > 0, "flags: masked, but no row describes a token of the output") &&
           require(checker, checker->masked_rows <= checker->limits->mask_places,
                   "flags: more masked rows than the table has places");
}

static bool check_adapter(struct checker *checker, uint32_t place)
{
    const struct step_limits *limits = checker->limits;
    return place == 0 || (require(checker, place <= limits->adapter_places, "adapter: no such place") &&
                          require(checker, limits->holds_adapter[place - 1], "adapter: its place is empty"));
}

static bool check_work(struct checker *checker, const struct work *work, const struct sequence *slots)
{
    if (!require(checker, work->slot < checker->limits->slots, "slot: does not exist") ||
        !require(checker, !checker->slot_taken[work->slot], "slot: has other work in this plan") ||
        !require(checker, work->open || slots[work->slot].open, "slot: holds no sequence"))
        return false;
    checker->slot_taken[work->slot] = true;
    if (work->open && !check_settings(checker, work->open)) return false;
    if (!check_adapter(checker, work->open ? work->open->adapter : slots[work->slot].adapter)) return false;
    struct prospect prospect = prospect_of(checker, work, &slots[work->slot]);
    return count_blocks(checker, work, &prospect) && check_additions(checker, work, &prospect) &&
           check_positions(checker, work, &prospect) && check_reports(checker, work, &prospect) &&
           check_masked_rows(checker, work, &prospect);
}

bool plan_check(const struct plan *plan, const struct sequence *slots, const struct step_limits *limits,
                struct error *err)
{
    const uint32_t pages = limits_page_count(limits);
    for (size_t i = 0; i < plan->copy_count; i++) {
        const struct block_copy copy = plan->copies[i];
        if (copy.from >= pages || copy.to >= pages || copy.from == copy.to)
            return error_set(err, ERROR_INVALID, "copies[%zu]: %u and %u are not two of the %u pages", i,
                             copy.from, copy.to, pages);
    }
    struct checker checker = {.limits = limits, .err = err};
    for (size_t i = 0; i < plan->work_count; i++)
        if (!check_work(&checker, &plan->work[i], slots)) return error_prefix(err, "work[%zu]", i);
    return true;
}

/* ---- Masks */

/* The bits past the vocabulary may be anything. */
static bool allows_any(const uint32_t *words, uint32_t vocabulary)
{
    const uint32_t whole_words = vocabulary / MASK_WORD_IDS, rest = vocabulary % MASK_WORD_IDS;
    for (uint32_t i = 0; i < whole_words; i++)
        if (words[i]) return true;
    return rest > 0 && (words[whole_words] & ((1U << rest) - 1)) != 0;
}

static bool check_written(const struct masks *masks, const struct step_limits *limits, struct error *err)
{
    struct checker checker = {.limits = limits, .err = err};
    const size_t mask_words = limits_mask_words(limits);
    if (!check_list(&checker, "written", masks->written, limits->mask_places, limits->mask_places))
        return false;
    if (masks->words.count != masks->written.count * mask_words)
        return error_set(err, ERROR_INVALID, "written: %zu masks of %zu words, but %zu words came",
                         masks->written.count, mask_words, masks->words.count);
    for (size_t i = 0; i < masks->written.count; i++)
        if (!allows_any(masks->words.items + i * mask_words, limits->vocabulary))
            return error_set(err, ERROR_INVALID, "written[%zu]: its mask allows no id", i);
    return true;
}

bool masks_check(const struct masks *masks, size_t rows, const struct step_limits *limits, bool *filled,
                 struct error *err)
{
    if (masks->places.count != rows)
        return error_set(err, ERROR_INVALID, "places: %zu, but %zu rows are masked", masks->places.count,
                         rows);
    if (!check_written(masks, limits, err)) return false;
    for (size_t i = 0; i < masks->written.count; i++) filled[masks->written.items[i]] = true;
    for (size_t i = 0; i < rows; i++) {
        const uint32_t place = masks->places.items[i];
        if (place != NO_MASK && (place >= limits->mask_places || !filled[place]))
            return error_set(err, ERROR_INVALID, "places[%zu]: %u holds no mask", i, place);
    }
    return true;
}
