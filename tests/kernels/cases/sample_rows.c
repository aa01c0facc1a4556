#include "tests/kernels/cases/sample_rows.h"

#include "common/bounds.h"
#include "common/numbers.h"
#include "kernels/math/formats.h"

enum { BIASED_IDS = 5, ENDING_IDS = 3, MOST_SELECTED_IDS = 6, MOST_BAD_WORDS = 300, BAD_WORD_IDS = 4 };
enum { LIST_WORDS_PER_ROW = 2 * BIASED_IDS + ENDING_IDS + MOST_SELECTED_IDS + MOST_BAD_WORDS * BAD_WORD_IDS };
enum { MASKS_PER_ROW = 3 }; /* The last is for sample_scene_constrain. */

#define PICK(trial, type, ...) \
    ((const type[]){__VA_ARGS__}[random_below(trial, COUNT_OF(((const type[]){__VA_ARGS__})))])

enum spread {
    SPREAD_BELL,
    SPREAD_TIES,
    SPREAD_CERTAIN, /* The top token's logprob is far below the spacing of floats near 1. */
    SPREAD_FAR,     /* Near -100, as GPT-2's are. */
    SPREAD_RISING,
    SPREAD_ZEROS, /* Of both signs. */
    SPREAD_HUGE,
    SPREAD_COUNT,
};

static float random_logit(struct trial *trial, enum spread spread, uint32_t id, uint32_t vocabulary)
{
    float bell = 0;
    for (int i = 0; i < 4; i++) bell += random_float(trial, 3);
    switch (spread) {
    case SPREAD_TIES: return floorf(bell);
    case SPREAD_CERTAIN: return id == vocabulary / 2 ? 36 : bell;
    case SPREAD_FAR: return bell - 100;
    case SPREAD_RISING: return 12 * (float)id / (float)vocabulary;
    case SPREAD_ZEROS: return copysignf(0, bell);
    case SPREAD_HUGE: return bell * 1e30F;
    default: return bell;
    }
}

static struct sampling random_sampling(struct trial *trial, uint32_t vocabulary)
{
    struct sampling sampling;
    sampling.repetition_penalty = PICK(trial, float, 1, 1, 1, 1.3F, 0.5F);
    sampling.presence_penalty = PICK(trial, float, 0, 0, 0, 0.7F, -2);
    sampling.frequency_penalty = PICK(trial, float, 0, 0, 0, 1, -0.3F);
    sampling.min_tokens = PICK(trial, uint32_t, 0, 0, 1, 8, UINT32_MAX);
    sampling.temperature = PICK(trial, float, 1, 1, 0.7F, 0.3F, 2, 1e-5F, 100);
    sampling.top_k =
        PICK(trial, uint32_t, 0, 0, 0, 0, 1, 2, 40, 3000, vocabulary - 1, vocabulary, UINT32_MAX);
    sampling.top_p = PICK(trial, float, 1, 1, 1, 0.95F, 0.9F, 0.5F, 1e-9F);
    sampling.min_p = PICK(trial, float, 0, 0, 0, 0, 1e-4F, 0.05F, 1);
    return sampling;
}

/* Often one that leads, since a change to any other rarely matters; now and then one past the vocabulary. */
static uint32_t telling_id(struct trial *trial, const float *logits, uint32_t vocabulary, bool may_exceed)
{
    if (may_exceed && random_below(trial, 10) == 0) return vocabulary + random_below(trial, 3);
    const uint32_t tries = PICK(trial, uint32_t, 1, 1, vocabulary / 50, vocabulary);
    uint32_t best = random_below(trial, vocabulary);
    for (uint32_t i = 1; i < MIN(tries, 2000); i++) {
        const uint32_t id = random_below(trial, vocabulary);
        if (logits[id] > logits[best]) best = id;
    }
    return best;
}

static struct list_range add_ids(struct trial *trial, struct sample_scene *scene, const float *logits,
                                 uint32_t most)
{
    struct list_range range = {scene->list_words, 0};
    for (uint32_t i = 0; i < most; i++) {
        const uint32_t id = telling_id(trial, logits, scene->vocabulary, true);
        bool is_new = true;
        for (uint32_t j = 0; j < range.count; j++) is_new &= scene->lists[range.first + j] != id;
        if (is_new) scene->lists[range.first + range.count++] = id;
    }
    scene->list_words += range.count;
    return range;
}

static void add_lists(struct trial *trial, struct sample_scene *scene, struct sample_row *row,
                      const float *logits)
{
    row->bias_ids = add_ids(trial, scene, logits, PICK(trial, uint32_t, 0, BIASED_IDS));
    row->bias_values = (struct list_range){scene->list_words, row->bias_ids.count};
    for (uint32_t i = 0; i < row->bias_ids.count; i++)
        scene->lists[scene->list_words++] = float_to_bits(PICK(trial, float, -100, -1.5F, 0.25F, 3, 9));
    row->ending_ids = add_ids(trial, scene, logits, MIN(ENDING_IDS, scene->vocabulary - 1));
    row->selected_first = scene->list_words;
    for (uint32_t i = 0; i < row->shape.selected; i++)
        scene->lists[scene->list_words++] = telling_id(trial, logits, scene->vocabulary, false);
}

static struct report_shape random_shape(struct trial *trial, uint32_t vocabulary)
{
    const uint32_t top = PICK(trial, uint32_t, 0, 1, 5, 20, 100, MAX_TOP_LOGPROBS);
    const uint32_t selected = PICK(trial, uint32_t, 0, 1, MOST_SELECTED_IDS);
    return (struct report_shape){MIN(top, vocabulary), selected,
                                 .whole = PICK(trial, uint32_t, 0, 0, vocabulary)};
}

static void add_history(struct trial *trial, const struct sample_scene *scene, const struct sample_row *row,
                        const float *logits)
{
    uint32_t *tokens = scene->tokens + (size_t)row->slot * HISTORY_POSITIONS;
    for (uint32_t position = 0; position < HISTORY_POSITIONS; position++) {
        const bool is_history = position <= row->position,
                   repeats = position > 0 && random_below(trial, 3) == 0;
        tokens[position] = repeats && is_history ? tokens[random_below(trial, position)]
                                                 : telling_id(trial, logits, scene->vocabulary, is_history);
    }
}

/* A few ids, half of them or nearly all, and always `spared`. It may end before the vocabulary does. */
static struct list_range add_mask(struct trial *trial, struct sample_scene *scene, uint32_t spared)
{
    const uint32_t one_in = PICK(trial, uint32_t, 2, 500, UINT32_MAX),
                   end = PICK(trial, uint32_t, spared + 1, scene->vocabulary);
    const bool inverted = random_below(trial, 4) == 0;
    uint32_t *words = scene->lists + scene->list_words;
    for (uint32_t id = 0; id < end; id++)
        if (id == spared || (random_word(trial) % one_in == 0) != inverted)
            words[id / MASK_WORD_IDS] |= 1U << id % MASK_WORD_IDS;
    const struct list_range mask = {scene->list_words, DIVIDE_UP(end, MASK_WORD_IDS)};
    scene->list_words += mask.count;
    return mask;
}

/* Most begin as the history ends, in its output or reaching back into its prompt. None ends in `spared`. */
static void add_bad_words(struct trial *trial, struct sample_scene *scene, struct sample_row *row,
                          const float *logits, uint32_t spared)
{
    const uint32_t *next = scene->tokens + next_token_index(row);
    row->bad_words.first = scene->list_words;
    for (uint32_t left = PICK(trial, uint32_t, 1, 6, MIN(MOST_BAD_WORDS, scene->vocabulary)); left > 0;
         left--) {
        const uint32_t last = telling_id(trial, logits, scene->vocabulary, true);
        if (last == spared) continue;
        for (uint32_t back = random_below(trial, MIN(BAD_WORD_IDS, row->position + 2)); back > 0; back--)
            scene->lists[scene->list_words++] = *(next - back) + (random_below(trial, 5) == 0);
        scene->lists[scene->list_words++] = last | BAD_WORD_END;
    }
    row->bad_words.count = scene->list_words - row->bad_words.first;
}

static bool is_ending(const struct sample_scene *scene, const struct sample_row *row, uint32_t id)
{
    for (uint32_t i = 0; i < row->ending_ids.count; i++)
        if (scene->lists[row->ending_ids.first + i] == id) return true;
    return false;
}

static void add_removals(struct trial *trial, struct sample_scene *scene, struct sample_row *row,
                         const float *logits)
{
    uint32_t spared = random_below(trial, scene->vocabulary);
    while (is_ending(scene, row, spared)) spared = (spared + 1) % scene->vocabulary;
    if (random_below(trial, 3) == 0) row->allowed_mask = add_mask(trial, scene, spared);
    if (random_below(trial, 3) == 0) row->constraint = add_mask(trial, scene, spared);
    if (random_below(trial, 3) == 0) add_bad_words(trial, scene, row, logits, spared);
}

static void add_row(struct trial *trial, struct sample_scene *scene, uint32_t slot)
{
    const uint32_t vocabulary = scene->vocabulary;
    float *logits = scene->logits + (size_t)slot * vocabulary;
    for (uint32_t id = 0; id < vocabulary; id++)
        logits[id] = random_logit(trial, slot % SPREAD_COUNT, id, vocabulary);

    struct sample_row *row = &scene->rows[slot];
    row->slot = slot;
    row->position = random_below(trial, HISTORY_POSITIONS - 1);
    row->prompt_tokens = row->position + 1 - random_below(trial, MIN(row->position + 1, 12));
    row->task = PICK(trial, uint32_t, SAMPLE_DRAW, SAMPLE_DRAW, SAMPLE_KNOWN, SAMPLE_GUESS);
    row->seed_low = random_word(trial);
    row->seed_high = random_word(trial);
    row->choice = random_below(trial, 5);
    row->sampling = random_sampling(trial, vocabulary);
    row->mode = slot % (REPORT_TOKEN_ONLY + 1);
    if (row->mode != REPORT_TOKEN_ONLY) row->shape = random_shape(trial, vocabulary);
    add_lists(trial, scene, row, logits);
    add_history(trial, scene, row, logits);
    add_removals(trial, scene, row, logits);
}

struct sample_scene sample_scene_create(struct trial *trial, uint32_t vocabulary, uint32_t row_count)
{
    device_demand(trial, (struct backend_demand){.rows = row_count + 1,
                                                 .sample_rows = row_count + 1,
                                                 .context_tokens = HISTORY_POSITIONS,
                                                 .vocabulary = vocabulary});
    struct sample_scene scene = {
        .vocabulary = vocabulary,
        .row_count = row_count,
        .rows = TRIAL_ARRAY(trial, struct sample_row, row_count),
        .logits = TRIAL_ARRAY(trial, float, (size_t)vocabulary *row_count),
        .tokens = TRIAL_ARRAY(trial, uint32_t, (size_t)row_count * HISTORY_POSITIONS),
        .lists = TRIAL_ARRAY(trial, uint32_t,
                             (size_t)row_count *
                                 (LIST_WORDS_PER_ROW + MASKS_PER_ROW * DIVIDE_UP(vocabulary, MASK_WORD_IDS))),
    };
    for (uint32_t slot = 0; slot < row_count; slot++) add_row(trial, &scene, slot);
    return scene;
}

uint32_t *sample_scene_constrain(struct sample_scene *scene, struct sample_row *row)
{
    row->constraint = (struct list_range){scene->list_words, DIVIDE_UP(scene->vocabulary, MASK_WORD_IDS)};
    scene->list_words += row->constraint.count;
    return scene->lists + row->constraint.first;
}

struct sample_scene sample_scene_copy(struct trial *trial, const struct sample_scene *scene)
{
    const size_t row_bytes = scene->row_count * sizeof *scene->rows;
    const size_t token_bytes = sizeof(uint32_t) * scene->row_count * HISTORY_POSITIONS;
    struct sample_scene copy = *scene;
    copy.rows = memcpy(TRIAL_ARRAY(trial, char, row_bytes), scene->rows, row_bytes);
    copy.tokens = memcpy(TRIAL_ARRAY(trial, char, token_bytes), scene->tokens, token_bytes);
    return copy;
}

/* A word of poison follows each report, and the padding's whole report must stay poison. */
static uint32_t place_reports(struct sample_row *rows, uint32_t count)
{
    uint32_t words = 0;
    for (uint32_t i = 0; i < count; i++) {
        rows[i].report_first = words;
        words += report_words(rows[i].shape) + 1;
    }
    return words;
}

static const float *upload_logits(struct trial *trial, const struct sample_scene *scene, uint32_t first,
                                  uint32_t count)
{
    const size_t vocabulary = scene->vocabulary, stride = vocabulary + 1, total = (count + 1) * stride;
    float *logits = TRIAL_ARRAY(trial, float, total);
    for (size_t i = 0; i < total; i++) logits[i] = NAN;
    for (size_t i = 0; i < count; i++)
        memcpy(logits + i * stride, scene->logits + (first + i) * vocabulary, vocabulary * sizeof(float));
    return device_floats(trial, logits, total);
}

struct sample_outcome sample_scene_run(struct trial *trial, const struct sample_scene *scene, uint32_t first,
                                       uint32_t count)
{
    struct sample_row *rows = TRIAL_ARRAY(trial, struct sample_row, count + 1);
    memcpy(rows, scene->rows + first, count * sizeof *rows);
    rows[count].slot = SLOT_NONE;
    const uint32_t words = place_reports(rows, count + 1);
    const size_t token_bytes = sizeof(uint32_t) * scene->row_count * HISTORY_POSITIONS;
    const struct sample_args args = {
        .reports = device_output(trial, NULL, words * sizeof(uint32_t)),
        .logits = upload_logits(trial, scene, first, count),
        .logits_stride = scene->vocabulary + 1,
        .rows = device_input(trial, rows, (count + 1) * sizeof *rows),
        .lists = device_words(trial, scene->lists, scene->list_words),
        .row_count = count + 1,
        .vocabulary = scene->vocabulary,
        .tables = {.tokens = device_output(trial, scene->tokens, token_bytes),
                   .token_stride = HISTORY_POSITIONS},
    };
    trial->backend->ops->sample(trial->backend, &args);

    const uint32_t *reports = device_read(trial, args.reports, words * sizeof(uint32_t));
    const struct sample_outcome outcome = {TRIAL_ARRAY(trial, const struct report_row *, scene->row_count),
                                           device_read(trial, args.tables.tokens, token_bytes)};
    for (uint32_t i = 0; i < count; i++) {
        outcome.reports[first + i] = (const struct report_row *)(reports + rows[i].report_first);
        REQUIRE(trial, reports[rows[i + 1].report_first - 1] == POISON_WORD);
    }
    for (uint32_t word = rows[count].report_first; word < words; word++)
        REQUIRE(trial, reports[word] == POISON_WORD);
    return outcome;
}
