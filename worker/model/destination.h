/* A matrix or vector that has been loaded, and what it takes to fill it from another source. */
#pragma once

#include "worker/model/loader.h"

struct destination {
    struct destination *next;
    struct weight_mapping mapping;
    const char *suffix;
    struct matrix_shape shape;     /* Of what fills it: plain or coded. */
    struct matrix *matrix, *draft; /* Either may be NULL. The second is a MATRIX_DRAFT. */
    float *vector;                 /* NULL for a matrix. */
};

/* One expert on its way to the device, which keeps any failure. */
struct filling {
    struct device *device;
    const struct destination *destination;
    uint32_t expert;
    const uint32_t *order; /* For a reordered coding. */
    struct buffer *floats; /* Scratch. */
};

/* Pieces come in order. `numbers` has matrix_output_bytes for each output. */
void destination_fill_piece(const struct filling *filling, struct share piece, const void *numbers);

/* ---- Loading again */

size_t destination_bytes(const struct destination *destination);

/* Assembles its contents on the host, from a source that gives the served types. Refuses NaN, infinity, and
 * weights that are not quantised as the served ones are. Any thread. */
bool destination_read(const struct destination *destination, struct tensor_source *source, void *to,
                      struct error *err);

void destination_fill(const struct destination *destination, struct device *device, const void *contents);
