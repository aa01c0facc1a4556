/* The layout of the KV cache. A block holds, for each key head, the bf16 keys of its tokens and then
 * their values, each as a plain row. */
#pragma once

#include <type_traits>

#include "kernels/cuda/kernel.cuh"

template <uint32_t Size> using head_size = std::integral_constant<uint32_t, Size>;

/* Calls use(head_size<size>()) if the kernels have that size, and returns whether they do. */
template <class Use> static bool with_head_size(uint32_t size, Use use)
{
    switch (size) {
    case 64: use(head_size<64>()); return true;
    case 80: use(head_size<80>()); return true;
    case 96: use(head_size<96>()); return true;
    case 128: use(head_size<128>()); return true;
    case 256: use(head_size<256>()); return true;
    case 512: use(head_size<512>()); return true;
    default: return false;
    }
}

#define HEAD_SIZES_IN_WORDS "64, 80, 96, 128, 256 and 512"

/* From a token's key to its value, in numbers. */
template <uint32_t Size> constexpr uint32_t VALUE_OFFSET = TOKENS_PER_BLOCK *Size;

DEVICE_INLINE const uint32_t *blocks_of(const sequence_tables &tables, uint32_t slot)
{
    return tables.blocks + size_t{slot} * tables.block_stride;
}

template <uint32_t Size>
DEVICE_INLINE uint16_t *cached_key(const kv_layer &cache, const uint32_t *blocks, uint32_t head,
                                   uint32_t position)
{
    char *block =
        static_cast<char *>(cache.blocks) + blocks[position / TOKENS_PER_BLOCK] * cache.block_stride_bytes;
    return reinterpret_cast<uint16_t *>(block) + head * 2 * VALUE_OFFSET<Size> +
           position % TOKENS_PER_BLOCK * Size;
}
