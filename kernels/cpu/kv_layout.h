/* Where keys and values lie in a block of the cache: head after head, keys and then values.
 *
 * Both are panels, so attention multiplies them as matmul does weights. A head's keys are one panel,
 * with a lane for each token. Its values are a panel for each 16 elements, with a lane for each
 * element. Heads are padded to whole panels. With bf16, two tokens may share a word: see panel.h. */
#pragma once

#include "common/bounds.h"
#include "kernels/cpu/matrix.h"

enum { MAX_HEAD_SIZE = 512 };

_Static_assert((int)TOKENS_PER_BLOCK == (int)PANEL_OUTPUTS, "a block's keys are one panel");

static inline size_t kv_value_panel_bytes(enum number_type type)
{
    return number_bytes(type) * TOKENS_PER_BLOCK * PANEL_OUTPUTS;
}

/* Of one head's keys in one block, and of its values too. */
static inline size_t kv_head_bytes(uint32_t head_size, enum number_type type)
{
    return DIVIDE_UP(head_size, PANEL_OUTPUTS) * kv_value_panel_bytes(type);
}

/* One head of one sequence. */
struct kv_head {
    char *first_block;
    const uint32_t *blocks;
    size_t block_stride_bytes, head_bytes;
};

static inline struct kv_head kv_head_of(struct kv_layer cache, const struct sequence_tables *tables,
                                        uint32_t slot, uint32_t head, size_t head_bytes)
{
    return (struct kv_head){.first_block = (char *)cache.blocks + 2 * head_bytes * head,
                            .blocks = tables->blocks + (size_t)slot * tables->block_stride,
                            .block_stride_bytes = cache.block_stride_bytes,
                            .head_bytes = head_bytes};
}

/* These give the panels of the block that holds a position. */

static inline char *kv_keys(const struct kv_head *head, uint32_t position)
{
    return head->first_block + head->blocks[position / TOKENS_PER_BLOCK] * head->block_stride_bytes;
}

static inline char *kv_values(const struct kv_head *head, uint32_t position)
{
    return kv_keys(head, position) + head->head_bytes;
}
