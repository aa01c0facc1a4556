/* A block's products and copies of boxes that are in flight. */
#pragma once

#include "kernels/cuda/hopper.cuh"
#include "tests/cuda/emulator/device.h"

namespace emulator
{
constexpr uint32_t MAX_PRODUCTS_IN_FLIGHT = 8, MAX_BOXES_IN_FLIGHT = 16, MAX_PRODUCT_GROUPS = 32;

struct async_product {
    float (*sums)[4];
    uint4 a;
    const slab_row *rows;
    uint32_t groups, step, slab_rows, group;
    uint32_t b[MAX_PRODUCT_GROUPS][2]; /* This lane's, as they were at the start. */
};

struct product_queue {
    async_product products[MAX_PRODUCTS_IN_FLIGHT];
    uint32_t started, finished, committed_groups;
};

struct box_copy {
    const uint64_t *barrier; /* Null if the place is free. */
    void *to;
    const CUtensorMap *map;
    uint32_t column, row;
};

struct hopper_state {
    product_queue products[MAX_BLOCK_THREADS];
    box_copy copies[MAX_BOXES_IN_FLIGHT];
};

/* These stop the process. */
void require_no_products_in_flight();
void require_no_boxes_in_flight();
} // namespace emulator
