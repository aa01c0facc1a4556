/* One task of a matmul: some rows times one group of panels. */
#pragma once

#include "kernels/cpu/context.h"
#include "kernels/cpu/matrix.h"

/* Enough to hide the fetching of the weights, and few enough to stay in the second-level cache. */
enum { PRODUCT_MAX_ROWS = 48 };

struct product {
    float (*sums)[GROUP_OUTPUTS]; /* [rows], to which the product is added. */
    const void *in;               /* From cpu_pack_rows, or [rows, stretches] of low_bit_inputs. */
    const struct matrix *weights;
    uint32_t first_output, rows;
    uint32_t outputs; /* A group, or half of one. */
};

/* Lays out a product's rows as its tiles read them. Each takes an even number of floats. */
void ISA(cpu_pack_rows)(float *out, const float *const *in, uint32_t count, size_t inputs);
/* Whether a dense product of this many rows, or more, may have half a group. */
bool ISA(cpu_dense_product_may_halve)(uint32_t rows);
void ISA(cpu_dense_product)(const struct product *product);
void ISA(cpu_low_bit_product)(const struct product *product);
