/* The two products of one term of an adapter with a few rows. Tiles choose the speed, and no bit. */
#pragma once

#include "kernels/cpu/context.h"

enum { LORA_BLOCK_ROWS = 32, LORA_TILE_RANKS = 4 };

struct lora_product {
    struct lora_term term;
    uint32_t rows;
    float *shrunk; /* [rows, shrunk_stride]: scale * (in * a^T). */
    size_t shrunk_stride;
};

/* Fills the columns of `shrunk` from `first` up to `end`. Each is a chain for each lane, with the inputs
 * ascending, then floats_sum, then the scale. */
void ISA(cpu_lora_shrink)(const struct lora_product *product, const float *const *in, uint32_t inputs,
                          uint32_t first, uint32_t end);

struct lora_columns {
    float *const *sums; /* [rows]: where the part's output 0 lies. */
    uint32_t step;      /* From one output to the next: 1 or 2. */
    uint32_t member;    /* With a step of 2: which of each pair is the part's. */
    uint32_t outputs;   /* All of the part's. */
    uint32_t first, end;
};

/* Adds shrunk * b to the sums. Each output's addend is one chain from 0, with the rank ascending. */
void ISA(cpu_lora_expand)(const struct lora_product *product, const struct lora_columns *columns);
