/* How the tensor memory accelerator finds a matmul's rows. */
#pragma once

#include <cuda.h>

#include "kernels/cuda/device.h"

#ifdef __cplusplus
extern "C" {
#endif

/* For boxes of `box_rows` rows and 64 inputs, which become slabs (hopper.cuh). `numbers` is [rows, inputs] in
 * bf16. A failure is kept by the device. */
bool map_rows(struct cuda_device *device, CUtensorMap *map, const void *numbers, uint32_t rows,
              uint32_t inputs, uint32_t box_rows);

#ifdef __cplusplus
}
#endif
