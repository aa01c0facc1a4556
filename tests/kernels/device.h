/* Device memory for a trial. Every allocation lies between guards, and what a case has not set holds
 * poison, which is NaN in every number type and far out of range as an index. */
#pragma once

#include "tests/kernels/trial.h"

enum { POISON_WORD = 0x7fc17fc1 };

void device_demand(struct trial *trial, struct backend_demand demand);

/* Sizes are even. An input must be unchanged when the case ends. */
const void *device_input(struct trial *trial, const void *data, size_t bytes);
/* Holds `data`, or poison if that is NULL. */
void *device_output(struct trial *trial, const void *data, size_t bytes);
void device_write(struct trial *trial, void *to, const void *data, size_t bytes);
void *device_read(struct trial *trial, const void *from, size_t bytes);

const float *device_floats(struct trial *trial, const float *floats, size_t count);
const uint32_t *device_words(struct trial *trial, const uint32_t *words, size_t count);
const void *device_operands(struct trial *trial, const float *floats, size_t count);

/* Skips the case if the shape is refused. */
struct matrix *device_empty_matrix(struct trial *trial, const struct matrix_shape *shape);
/* Sets all outputs of one expert, in several calls. */
void device_fill(struct trial *trial, struct matrix *matrix, const struct matrix_shape *shape,
                 uint32_t expert, const void *outputs);
/* Both, from [outputs, inputs] for each expert. */
const struct matrix *device_matrix(struct trial *trial, struct matrix_shape shape, const float *weights);

/* Rows of numbers with poison before and between them. */
struct grid {
    enum number_type type;
    uint32_t rows, width;
    uint32_t margin; /* Elements before each row. */
    uint32_t stride;
    void *first; /* The first row's first element. */
};

/* Takes the first four fields. Holds `floats`, [rows, width], or poison if that is NULL. */
struct grid grid_create(struct trial *trial, struct grid shape, const float *floats);
/* Returns [rows, width], and fails if a margin has been written. */
float *grid_read(struct trial *trial, struct grid grid);

/* For trial_run. */
void device_check_untouched(struct trial *trial);
void device_release_all(struct trial *trial);
