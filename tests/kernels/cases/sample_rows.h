/* Random rows for the sampler, and a way to run them. */
#pragma once

#include "tests/kernels/device.h"

enum { HISTORY_POSITIONS = 48 };

/* On the host. Row i has slot i. */
struct sample_scene {
    uint32_t vocabulary, row_count;
    struct sample_row *rows;
    float *logits;    /* [rows, vocabulary] */
    uint32_t *tokens; /* [rows, HISTORY_POSITIONS] */
    uint32_t *lists;
    uint32_t list_words;
};

struct sample_outcome {
    const struct report_row **reports; /* By row. */
    const uint32_t *tokens;            /* The table afterwards. */
};

/* The rows differ in the spread of their logits, their task, their settings and what they report. */
struct sample_scene sample_scene_create(struct trial *trial, uint32_t vocabulary, uint32_t row_count);
/* Gives the row a constraint that allows nothing yet, and returns its words. Once for each row. */
uint32_t *sample_scene_constrain(struct sample_scene *scene, struct sample_row *row);
/* With rows and tokens of its own. */
struct sample_scene sample_scene_copy(struct trial *trial, const struct sample_scene *scene);

/* Runs `count` rows from `first` on as one batch, followed by a row of padding. */
struct sample_outcome sample_scene_run(struct trial *trial, const struct sample_scene *scene, uint32_t first,
                                       uint32_t count);

static inline size_t next_token_index(const struct sample_row *row)
{
    return (size_t)row->slot * HISTORY_POSITIONS + row->position + 1;
}
