/* Completes activations of which each rank has computed its own columns. */
#pragma once

#include "worker/device.h"
#include "worker/group/split.h"

struct gather_args {
    void *matrix; /* [rows, split.total] */
    void *parts;  /* Scratch of gather_scratch_bytes. */
    const struct split *split;
    uint32_t rows;
    size_t element_bytes;
};

size_t gather_scratch_bytes(const struct device *device, const struct split *split, uint32_t rows,
                            size_t element_bytes);

/* Does nothing if this rank has all the columns. */
void gather_columns(struct device *device, const struct gather_args *args);

/* The copy that goes the other way. */
struct copy_args copy_reversed(struct copy_args copy);
