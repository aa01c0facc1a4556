/* Copies within the device. They are kernels, which follow one another more closely than the copy engine's
 * work does. A block takes a stretch of one row. */
#include "kernels/cuda/kernel.cuh"

namespace
{

constexpr uint32_t THREADS = 128, THREAD_ITEMS = 4;
constexpr size_t MOST_GRID_HEIGHT = 65535;

kernel_shape shape_for(uint32_t rows, size_t row_items)
{
    const size_t stretches = MIN(DIVIDE_UP(row_items, THREADS * THREAD_ITEMS), MOST_GRID_HEIGHT);
    return {dim3(rows, static_cast<uint32_t>(stretches)), THREADS};
}

template <class Visit> DEVICE_INLINE void each_item(size_t row_items, Visit visit)
{
    for (size_t item = blockIdx.y * THREADS + threadIdx.x; item < row_items; item += gridDim.y * THREADS)
        visit(item);
}

struct rectangles {
    copy_args each[MAX_COPIES];
};

/* blockIdx.z is the rectangle. */
template <class Item> __global__ void copy_kernel(rectangles all)
{
    take_turn();
    const copy_args args = all.each[blockIdx.z];
    if (blockIdx.x >= args.rows) return;
    auto *to = reinterpret_cast<Item *>(static_cast<char *>(args.to) + blockIdx.x * args.to_stride_bytes);
    const auto *from = reinterpret_cast<const Item *>(static_cast<const char *>(args.from) +
                                                      blockIdx.x * args.from_stride_bytes);
    each_item(args.row_bytes / sizeof(Item), [&](size_t item) { to[item] = from[item]; });
}

/* Returns false if a rectangle is not made of aligned items of this type. */
template <class Item> bool try_copy(cuda_device *device, const copy_args *copies, uint32_t count)
{
    rectangles all = {};
    uint32_t most_rows = 0;
    size_t most_row_bytes = 0;
    for (uint32_t i = 0; i < count; i++) {
        const copy_args &args = all.each[i] = copies[i];
        if (!is_aligned(args.to, sizeof(Item)) || !is_aligned(args.from, sizeof(Item)) ||
            (args.to_stride_bytes | args.from_stride_bytes | args.row_bytes) % sizeof(Item) != 0)
            return false;
        most_rows = MAX(most_rows, args.rows);
        most_row_bytes = MAX(most_row_bytes, args.row_bytes);
    }
    kernel_shape shape = shape_for(most_rows, most_row_bytes / sizeof(Item));
    shape.grid.z = count;
    device_launch(device, "copy", copy_kernel<Item>, shape, all);
    return true;
}

/* Moves element `along` of item `item`. */
DEVICE_INLINE void move_element(const move_args &args, size_t item, size_t along)
{
    const size_t to = args.to_index ? args.to_index[item] : item;
    const size_t from = args.from_index ? args.from_index[item] : item;
    if (to == UINT32_MAX || from == UINT32_MAX) return;
    if (args.columns)
        args.to[along * args.to_stride + to] = args.from[along * args.from_stride + from];
    else
        args.to[to * args.to_stride + along] = args.from[from * args.from_stride + along];
}

__global__ void move_kernel(move_args args)
{
    take_turn();
    if (args.columns)
        each_item(args.count, [&](size_t column) { move_element(args, column, blockIdx.x); });
    else
        each_item(args.width, [&](size_t column) { move_element(args, blockIdx.x, column); });
}

} // namespace

void cuda_copy(backend *backend, const copy_args *copies, uint32_t count)
{
    CHECK(count > 0 && count <= MAX_COPIES);
    cuda_device *device = device_of(backend);
    if (try_copy<uint4>(device, copies, count) || try_copy<uint32_t>(device, copies, count)) return;
    try_copy<uint8_t>(device, copies, count);
}

void cuda_move(backend *backend, const move_args *args)
{
    const kernel_shape shape =
        args->columns ? shape_for(args->width, args->count) : shape_for(args->count, args->width);
    device_launch(device_of(backend), "move", move_kernel, shape, *args);
}
