/* Memory and weights for the workloads. Each function stops the process if memory runs out. */
#pragma once

#include "kernels/backend.h"

void *allocate_or_stop(struct backend *backend, size_t bytes);
/* Uniform from -largest to largest, and the same for the same count. */
void *made_up_numbers(struct backend *backend, enum number_type type, size_t count, float largest);
/* Every expert of a stack gets the same numbers, in memory of its own. */
struct matrix *made_up_matrix(struct backend *backend, struct matrix_shape shape, const void *numbers);
