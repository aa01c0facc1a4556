#include "tests/kernels/picks.h"

#include <math.h>

void picks_sort(struct trial *trial, struct picks *picks, uint32_t experts)
{
    const uint32_t count = picks->rows * picks->top_k;
    picks->by_expert = TRIAL_ARRAY(trial, uint32_t, count);
    picks->starts = TRIAL_ARRAY(trial, uint32_t, experts + 1);
    uint32_t *next = picks->by_expert;
    for (uint32_t expert = 0; expert < experts; expert++) {
        for (uint32_t number = 0; number < count; number++)
            if (picks->experts[number] == expert) *next++ = number;
        picks->starts[expert + 1] = (uint32_t)(next - picks->by_expert);
    }
    while (next < picks->by_expert + count) *next++ = POISON_WORD;
}

static void pick_for_row(struct trial *trial, uint32_t *picked, uint32_t top_k, uint32_t experts)
{
    const bool skewed = experts >= top_k + 2, has_favourite = skewed && top_k > 1;
    const uint32_t favourite = experts - 1, unused = experts / 2;
    const uint32_t *order = random_permutation(trial, experts);
    for (uint32_t rank = 0; rank < top_k; order++)
        if (!(skewed && *order == unused) && !(has_favourite && *order == favourite)) picked[rank++] = *order;
    if (has_favourite) picked[random_below(trial, top_k)] = favourite;
}

struct picks picks_random(struct trial *trial, uint32_t rows, uint32_t top_k, uint32_t experts)
{
    const size_t count = (size_t)rows * top_k;
    struct picks picks = {TRIAL_ARRAY(trial, uint32_t, count), random_floats(trial, count, 1), .rows = rows,
                          .top_k = top_k};
    for (size_t row = 0; row < rows; row++) pick_for_row(trial, picks.experts + row * top_k, top_k, experts);
    for (size_t i = 0; i < count; i++)
        if (i / top_k % 7 == 4) picks.experts[i] = EXPERT_NONE, picks.weights[i] = NAN;
    picks_sort(trial, &picks, experts);
    return picks;
}

struct picks picks_of_rows(struct trial *trial, const struct picks *all, const uint32_t *rows, uint32_t count,
                           uint32_t experts)
{
    struct picks picks = {chosen_rows(trial, all->experts, all->top_k, rows, count),
                          chosen_rows(trial, all->weights, all->top_k, rows, count), .rows = count,
                          .top_k = all->top_k};
    picks_sort(trial, &picks, experts);
    return picks;
}

struct picks picks_upload(struct trial *trial, const struct picks *picks, uint32_t experts)
{
    const size_t count = (size_t)picks->rows * picks->top_k;
    return (struct picks){.experts = (uint32_t *)device_words(trial, picks->experts, count),
                          .weights = (float *)device_floats(trial, picks->weights, count),
                          .by_expert = (uint32_t *)device_words(trial, picks->by_expert, count),
                          .starts = (uint32_t *)device_words(trial, picks->starts, experts + 1),
                          .rows = picks->rows,
                          .top_k = picks->top_k};
}
