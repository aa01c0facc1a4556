/* A block's shared memory, and the asynchronous copies into it. */
#pragma once

#include "tests/cuda/emulator/device.h"

namespace emulator
{
constexpr uint32_t MAX_SHARED_VARIABLES = 16;
constexpr size_t SHARED_GAP_BYTES = 128; /* Between variables, for ASan to guard. */
constexpr size_t DYNAMIC_ALIGNMENT = 1024;
constexpr uint32_t MAX_COPIES_IN_FLIGHT = 256; /* More than a warp has room for. */

struct async_copy {
    void *to;
    const void *from; /* Null for zeros. */
    uint32_t group;
    uint4 bytes; /* As they were at the start. */
};

struct copy_queue {
    async_copy copies[MAX_COPIES_IN_FLIGHT];
    uint32_t started, landed, committed_groups;
    bool has_waited; /* In this block. */
};

/* The dynamic part is the first variable. */
struct shared_memory {
    struct variable {
        const void *key;
        char *start;
        size_t bytes;
    } variables[MAX_SHARED_VARIABLES];
    uint32_t variable_count;
    size_t free_bytes;
    copy_queue copy_queues[MAX_BLOCK_THREADS];
    alignas(DYNAMIC_ALIGNMENT) char storage[DYNAMIC_ALIGNMENT + MAX_SHARED_BYTES +
                                            2 * SHARED_GAP_BYTES * MAX_SHARED_VARIABLES];
};

/* All ones is NaN in every float format. */
void fill_with_nan(void *start, size_t bytes);

void shared_begin_launch(shared_memory &memory, size_t dynamic_bytes, size_t limit_bytes);
/* Fills it with NaN. */
void shared_begin_block(shared_memory &memory);
/* Makes it the running threads'. */
void shared_select(shared_memory &memory);

/* These stop the process. */
void require_shared_chunk(const void *chunk); /* 16 aligned bytes within one variable. */
void require_no_copies_in_flight();
} // namespace emulator
