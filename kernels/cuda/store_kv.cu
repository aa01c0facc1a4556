/* Norms and rotates queries and keys, and fills the cache. A warp takes one head of one row. */
#include "kernels/cuda/cache.cuh"

namespace
{

constexpr uint32_t HEAD_WARPS = 4;

/* Lane l has elements l, l + 32 and so on. Past the head's end they are zeros. */
template <uint32_t Size> struct head {
    static constexpr uint32_t count = DIVIDE_UP(Size, WARP_LANES);
    float numbers[count];
};

DEVICE_INLINE uint32_t own_element(uint32_t i)
{
    return i * WARP_LANES + this_lane();
}

/* A head in memory, and its norm. */
struct head_source {
    const float *numbers, *weight; /* The weight may be NULL. */
    float scale;
};

DEVICE_INLINE float element_of(const head_source &from, uint32_t element)
{
    return from.numbers[element] * from.scale * (from.weight ? from.weight[element] : 1.0F);
}

template <uint32_t Size> DEVICE_INLINE head<Size> load_head(const head_source &from)
{
    head<Size> loaded;
#pragma unroll
    for (uint32_t i = 0; i < loaded.count; i++)
        loaded.numbers[i] = own_element(i) < Size ? element_of(from, own_element(i)) : 0.0F;
    return loaded;
}

template <uint32_t Size> DEVICE_INLINE void store_head(uint16_t *to, const head<Size> &from)
{
#pragma unroll
    for (uint32_t i = 0; i < from.count; i++)
        if (own_element(i) < Size) to[own_element(i)] = to_operand(from.numbers[i]);
}

template <uint32_t Size> DEVICE_INLINE float norm_scale(const float *numbers, float epsilon)
{
    const head<Size> own = load_head<Size>({numbers, nullptr, 1.0F});
    float squares = 0.0F;
    for (const float number : own.numbers) squares = fmaf(number, number, squares);
    return 1.0F / sqrtf(lanes_sum<WARP_LANES>(squares) / Size + epsilon);
}

/* The other element of a pair may be any lane's, so it is read and normed again. */
template <uint32_t Size>
DEVICE_INLINE void rotate_head(head<Size> &own, const head_source &from, const float *rotation, uint32_t half)
{
#pragma unroll
    for (uint32_t i = 0; i < own.count; i++) {
        const uint32_t element = own_element(i);
        const bool low = element < half, rotates = element < 2 * half;
        const uint32_t pair = low ? element : rotates ? element - half : 0;
        const float turned = element_of(from, low ? pair + half : pair) * rotation[half + pair];
        const float rotated = fmaf(own.numbers[i], rotation[pair], low ? -turned : turned);
        own.numbers[i] = rotates ? rotated : own.numbers[i];
    }
}

template <uint32_t Size>
DEVICE_INLINE head<Size> prepare_head(const store_kv_args &args, const float *numbers, const float *weight,
                                      uint32_t position)
{
    const head_source from = {numbers, weight, weight ? norm_scale<Size>(numbers, args.epsilon) : 1.0F};
    head<Size> own = load_head<Size>(from);
    const uint32_t rotary_size = args.rotary_size ? args.rotary_size : Size;
    if (args.rope_cache)
        rotate_head(own, from, args.rope_cache + size_t{position} * rotary_size, rotary_size / 2);
    return own;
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
    head<Size> own =
        prepare_head<Size>(args, source, index < queries ? args.query_norm : args.key_norm, row.position);
    if (index < queries) {
        store_head(static_cast<uint16_t *>(args.queries) + (size_t{blockIdx.x} * queries + index) * Size,
                   own);
        return;
    }

    const float *numbers = source + keys * Size;
    head<Size> value = load_head<Size>(
        {numbers, nullptr, args.norms_values ? norm_scale<Size>(numbers, args.epsilon) : 1.0F});
    move_faults_to_key(own, value);
    uint16_t *key =
        cached_key<Size>(args.cache, blocks_of(args.batch.tables, row.slot), index - queries, row.position);
    store_head(key, own);
    store_head(key + VALUE_OFFSET<Size>, value);
}

} // namespace

size_t cuda_kv_block_bytes(backend *, head_shape heads, error *err)
{
    if (with_head_size(heads.size, [](auto) {}))
        return size_t{heads.keys} * 2 * TOKENS_PER_BLOCK * heads.size * sizeof(uint16_t);
    error_set(err, ERROR_UNSUPPORTED,
              "head size %u: the CUDA kernels take " HEAD_SIZES_IN_WORDS "; use --device cpu", heads.size);
    return 0;
}

void cuda_store_kv(backend *backend, const store_kv_args *args)
{
    CHECK(args->rotary_size % 2 == 0 && args->rotary_size <= args->heads.size);
    const dim3 grid(args->batch.row_count, DIVIDE_UP(args->heads.queries + args->heads.keys, HEAD_WARPS));
    const bool launched = with_head_size(args->heads.size, [&](auto size) {
        device_launch(device_of(backend), "store_kv", store_kv_kernel<decltype(size)::value>,
                      {grid, HEAD_WARPS * WARP_LANES}, *args);
    });
    CHECK(launched);
}
