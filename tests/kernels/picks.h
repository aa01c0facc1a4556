/* Picks of experts, as the host and as a trial's device hold them. */
#pragma once

#include "tests/kernels/device.h"

/* Fills `by_expert` and `starts` from the rest. What `by_expert` does not need holds poison. */
void picks_sort(struct trial *trial, struct picks *picks, uint32_t experts);

/* Distinct experts for each row. Every seventh row is padding, with NaN for weights. If there are two more
 * experts than `top_k`, one is picked by no row and, unless `top_k` is 1, one by all. */
struct picks picks_random(struct trial *trial, uint32_t rows, uint32_t top_k, uint32_t experts);
/* The picks of some of the rows, in the order given. */
struct picks picks_of_rows(struct trial *trial, const struct picks *all, const uint32_t *rows, uint32_t count,
                           uint32_t experts);
struct picks picks_upload(struct trial *trial, const struct picks *picks, uint32_t experts);

static inline bool picks_pad(const struct picks *picks, size_t row)
{
    return picks->experts[row * picks->top_k] == EXPERT_NONE;
}
