/* One task of a matmul: some rows times one group of panels. */
#pragma once

#include "kernels/cpu/context.h"
#include "kernels/cpu/matrix.h"

/* Enough to hide the fetching of the weights, and few enough to stay in the second-level cache. */
enum { PRODUCT_MAX_ROWS = 48 };

struct product {
    float (*sums)[GROUP_OUTPUTS]; /* [rows], to which the product is added. */
    const void *in;               /* From cpu_prepare_rows. */
    const struct matrix *weights;
    uint32_t first_output, rows;
    uint32_t outputs; /* A group, or half of one. */
};

/* Whether a product of this many rows, or more, may have half a group. */
bool ISA(cpu_product_may_halve)(const struct matrix *weights, uint32_t rows);

/* Some inputs of a group's panels of numbers. */
struct stretch {
    const char *first_panel;
    size_t plane_bytes, first_input, inputs;
    size_t ahead_bytes, ahead_step_bytes; /* What the first tile fetches. The others go on where it ends. */
};

void ISA(cpu_multiply_stretch)(const struct product *product, struct stretch stretch);

/* For a plain matrix, for codes times floats or bf16, and for codes times bytes. */
void ISA(cpu_dense_product)(const struct product *product);
void ISA(cpu_coded_product)(const struct product *product);
void ISA(cpu_integer_product)(const struct product *product);
