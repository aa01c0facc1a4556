/* Attention over one random sequence, for comparisons of bits. */
#pragma once

#include "tests/kernels/trial.h"

enum { SEQUENCE_POSITIONS = 300 };

struct sequence_shape {
    struct head_shape heads;
    uint32_t window, first_row;
    float spread; /* The bound on queries, keys and values. */
};

static inline size_t sequence_result_count(const struct sequence_shape *shape)
{
    return (size_t)(SEQUENCE_POSITIONS - shape->first_row) * shape->heads.queries * shape->heads.size;
}

/* Returns the results from `first_row` on. Keys and values are rounded to `type` before they are stored. */
float *attend_to_sequence(struct trial *trial, const struct sequence_shape *shape, enum number_type type);
