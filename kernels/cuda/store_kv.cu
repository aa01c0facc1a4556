/* Norms and rotates queries and keys, and fills the cache. A warp takes one head of one row. */
#include "kernels/cuda/cache.cuh"

namespace
{

constexpr uint32_t HEAD_WARPS = 4;

/* Lane l has elements l, l + 32 and so on, and with them both halves of each pair that rotates. */
template <uint32_t Size> struct head {
    static constexpr uint32_t count = Size / WARP_LANES;
    float numbers[count];
};

template <uint32_t Size> DEVICE_INLINE head<Size> load_head(const float *from)
{
    head<Size> loaded;
#pragma unroll
    for (uint32_t i = 0; i < loaded.count; i++) loaded.numbers[i] = from[i * WARP_LANES + this_lane()];
    return loaded;
}

template <uint32_t Size> DEVICE_INLINE void store_head(uint16_t *to, const head<Size> &from)
{
#pragma unroll
    for (uint32_t i = 0; i < from.count; i++) to[i * WARP_LANES + this_lane()] = to_operand(from.numbers[i]);
}

template <uint32_t Size>
DEVICE_INLINE void norm_head(head<Size> &own, const head<Size> &weight, float epsilon)
{
    float squares = 0.0F;
    for (const float number : own.numbers) squares = fmaf(number, number, squares);
    const float scale = 1.0F / sqrtf(lanes_sum<WARP_LANES>(squares) / Size + epsilon);
#pragma unroll
    for (uint32_t i = 0; i < own.count; i++) own.numbers[i] = own.numbers[i] * scale * weight.numbers[i];
}

template <uint32_t Size> DEVICE_INLINE void rotate_head(head<Size> &own, const head<Size> &rope_cache)
{
    constexpr uint32_t half = head<Size>::count / 2;
#pragma unroll
    for (uint32_t i = 0; i < half; i++) {
        const float cosine = rope_cache.numbers[i], sine = rope_cache.numbers[i + half];
        const float low = own.numbers[i], high = own.numbers[i + half];
        own.numbers[i] = fmaf(low, cosine, -(high * sine));
        own.numbers[i + half] = fmaf(high, cosine, low * sine);
    }
}

/* Attention multiplies the values that a row must not see by zero, which does not hide a NaN or an
 * infinity: a bad draft token would spoil the rows before it. Keys are masked by selection, so the fault
 * moves into the key, where it reaches just the rows that see this token. */
template <uint32_t Size> DEVICE_INLINE void move_faults_to_key(head<Size> &key, head<Size> &value)
{
#pragma unroll
    for (uint32_t i = 0; i < key.count; i++) {
        if (float_is_finite(bf16_to_float(to_operand(value.numbers[i])))) continue;
        value.numbers[i] = 0.0F;
        key.numbers[i] = NAN;
    }
}

template <uint32_t Size> __global__ void store_kv_kernel(store_kv_args args)
{
    take_turn();
    const uint32_t queries = args.heads.queries, keys = args.heads.keys;
    const uint32_t index = blockIdx.y * HEAD_WARPS + this_warp();
    const batch_row row = args.batch.rows[blockIdx.x];
    if (row.slot == SLOT_NONE || index >= queries + keys) return;

    const float *source = args.qkv + (size_t{blockIdx.x} * (queries + 2 * keys) + index) * Size;
    head<Size> own = load_head<Size>(source);
    const float *weight = index < queries ? args.query_norm : args.key_norm;
    if (weight) norm_head(own, load_head<Size>(weight), args.epsilon);
    if (args.rope_cache) rotate_head(own, load_head<Size>(args.rope_cache + size_t{row.position} * Size));
    if (index < queries) {
        store_head(static_cast<uint16_t *>(args.queries) + (size_t{blockIdx.x} * queries + index) * Size,
                   own);
        return;
    }

    head<Size> value = load_head<Size>(source + keys * Size);
    move_faults_to_key(own, value);
    uint16_t *key =
        cached_key<Size>(args.cache, blocks_of(args.batch.tables, row.slot), index - queries, row.position);
    store_head(key, own);
    store_head(key + VALUE_OFFSET<Size>, value);
}

} // namespace

size_t cuda_kv_block_bytes(backend *, head_shape heads, error *err)
{
    if (heads.size == 64 || heads.size == 128)
        return size_t{heads.keys} * 2 * TOKENS_PER_BLOCK * heads.size * sizeof(uint16_t);
    error_set(err, ERROR_UNSUPPORTED, "head size %u: the CUDA kernels take 64 and 128; use --device cpu",
              heads.size);
    return 0;
}

void cuda_store_kv(backend *backend, const store_kv_args *args)
{
    CHECK(args->heads.size == 64 || args->heads.size == 128);
    const dim3 grid(args->batch.row_count, DIVIDE_UP(args->heads.queries + args->heads.keys, HEAD_WARPS));
    device_launch(device_of(backend), "store_kv",
                  args->heads.size == 64 ? store_kv_kernel<64> : store_kv_kernel<128>,
                  {grid, HEAD_WARPS * WARP_LANES}, *args);
}
