/* wgmma, barriers in shared memory, and copies of boxes. Like cp.async, whatever runs beside the threads
 * begins at the first moment that the hardware allows, and ends at the last. */
#include "tests/cuda/emulator/hopper.h"

#include "kernels/cuda/hopper.cuh"
#include "tests/cuda/emulator/grid.h"
#include "tests/cuda/emulator/sanitizers.h"
#include "tests/cuda/emulator/shared_memory.h"

namespace emulator
{
namespace
{
constexpr uint32_t PIECE_NUMBERS = sizeof(uint4) / sizeof(uint16_t),
                   SLAB_NUMBERS = SLAB_PIECES * PIECE_NUMBERS;

void require_slab(const void *start, size_t bytes)
{
    if (reinterpret_cast<uintptr_t>(start) % SLAB_ALIGNMENT != 0) fail("misaligned slab");
    require_shared_chunk(start);
    require_shared_chunk(static_cast<const char *>(start) + bytes - sizeof(uint4));
}

/* ---- wgmma */

uint32_t number_in(const slab_row *rows, uint32_t row, uint32_t index)
{
    const auto *number =
        reinterpret_cast<const uint16_t *>(&rows[row][place_in_slab(row, index / PIECE_NUMBERS)]) +
        index % PIECE_NUMBERS;
    IF_TSAN(__tsan_read_range(number, sizeof *number));
    return *number;
}

/* This lane's b0 or b1 of mma_m16n8k16. */
uint32_t word_of_b(const async_product &product, uint32_t group, uint32_t word)
{
    const auto number = [&](uint32_t k, uint32_t column) {
        if (product.slab_rows == 0) return number_in(product.rows, column, 16 * product.step + k);
        return number_in(product.rows + column / SLAB_NUMBERS * product.slab_rows, k, column % SLAB_NUMBERS);
    };
    const uint32_t k = 8 * word + lane() % 4 * 2, column = 8 * group + lane() / 4;
    return number(k, column) | number(k + 1, column) << 16;
}

void finish(const async_product &product)
{
    const uint32_t a[4] = {product.a.x, product.a.y, product.a.z, product.a.w};
    for (uint32_t group = 0; group < product.groups; group++) {
        const uint32_t *b = product.b[group];
        if (b[0] != word_of_b(product, group, 0) || b[1] != word_of_b(product, group, 1))
            fail("data race: wgmma's b changed before its thread waited for it");
        mma_m16n8k16(product.sums[group], a, b[0], b[1]);
    }
}

/* ---- Barriers and boxes */

struct barrier_state {
    uint16_t arrivals, missing;
    uint8_t phase;
    sync_point ends[2], copy_started;
};

barrier_state &state_of(uint64_t &barrier)
{
    static_assert(sizeof(barrier_state) == sizeof barrier);
    auto &state = reinterpret_cast<barrier_state &>(barrier);
    if (state.arrivals == UINT16_MAX) fail("a barrier in shared memory was not initialised");
    return state;
}

/* What the emulator keeps in a CUtensorMap. */
struct tensor {
    const char *start;
    uint64_t columns, rows, stride_bytes;
    uint32_t box_rows;
};

void land(const box_copy &copy)
{
    const auto &from = reinterpret_cast<const tensor &>(*copy.map);
    IF_TSAN(__tsan_write_range(copy.to, from.box_rows * sizeof(slab_row)));
    for (uint32_t i = 0; i < from.box_rows * SLAB_PIECES; i++) {
        const uint32_t row = i / SLAB_PIECES, column = copy.column + i % SLAB_PIECES * PIECE_NUMBERS;
        const bool inside = copy.row + row < from.rows && column < from.columns;
        const char *piece =
            inside ? from.start + (copy.row + row) * from.stride_bytes + column * sizeof(uint16_t) : nullptr;
        IF_TSAN(if (piece) __tsan_read_range(piece, sizeof(uint4)));
        static_cast<slab_row *>(copy.to)[row][place_in_slab(row, i % SLAB_PIECES)] =
            piece ? *reinterpret_cast<const uint4 *>(piece) : uint4{};
    }
}

box_copy *copy_for(const uint64_t *barrier)
{
    for (box_copy &copy : block_hopper().copies)
        if (copy.barrier == barrier) return &copy;
    return nullptr;
}

CUresult encode_tiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *start,
                      const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                      const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                      CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill)
{
    if (type != CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 || rank != 2 || sizes[0] % PIECE_NUMBERS != 0 ||
        box[0] != SLAB_NUMBERS || steps[0] != 1 || steps[1] != 1 ||
        interleave != CU_TENSOR_MAP_INTERLEAVE_NONE || swizzle != CU_TENSOR_MAP_SWIZZLE_128B ||
        fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
        fail("that tensor map is not emulated");
    if (reinterpret_cast<uintptr_t>(start) % 16 != 0 || strides[0] % 16 != 0 || sizes[0] == 0 ||
        sizes[1] == 0 || box[1] > 256)
        return CUDA_ERROR_INVALID_VALUE;
    reinterpret_cast<tensor &>(*map) = {static_cast<const char *>(start), sizes[0], sizes[1], strides[0],
                                        box[1]};
    return CUDA_SUCCESS;
}
} // namespace

void start_wgmma(float (*sums)[4], uint32_t groups, const uint4 &a, const slab_row *rows, uint32_t step,
                 uint32_t slab_rows)
{
    if (blockDim.x % (4 * WARP_LANES) != 0) fail("wgmma needs four warps");
    require_slab(rows, (slab_rows ? (groups / 8 - 1) * slab_rows + 16 : 8 * groups) * sizeof(slab_row));
    product_queue &queue = block_hopper().products[thread_number()];
    if (queue.started - queue.finished == MAX_PRODUCTS_IN_FLIGHT) fail("too many products in flight");
    async_product &product = queue.products[queue.started++ % MAX_PRODUCTS_IN_FLIGHT];
    product = {sums, a, rows, groups, step, slab_rows, queue.committed_groups, {}};
    for (uint32_t i = 0; i < 2 * groups; i++) product.b[i / 2][i % 2] = word_of_b(product, i / 2, i % 2);
}

void wait_for_wgmma(uint32_t pending_groups)
{
    product_queue &queue = block_hopper().products[thread_number()];
    for (; queue.finished != queue.started; queue.finished++) {
        const async_product &product = queue.products[queue.finished % MAX_PRODUCTS_IN_FLIGHT];
        if (queue.committed_groups - product.group <= pending_groups) return;
        finish(product);
    }
}

void require_no_products_in_flight()
{
    const product_queue &queue = block_hopper().products[thread_number()];
    if (queue.finished != queue.started) fail("a thread ended with a product in flight");
}

void require_no_boxes_in_flight()
{
    for (const box_copy &copy : block_hopper().copies)
        if (copy.barrier) fail("a block ended with a copy in flight");
}
} // namespace emulator

using namespace emulator;

void wgmma_commit()
{
    block_hopper().products[thread_number()].committed_groups++;
}

void mbarrier_init(uint64_t &barrier, uint32_t arrivals)
{
    const auto count = static_cast<uint16_t>(arrivals);
    reinterpret_cast<barrier_state &>(barrier) = {count, count, 0, {}, {}};
}

void mbarrier_arrive(uint64_t &barrier)
{
    barrier_state &state = state_of(barrier);
    state.ends[state.phase].release();
    if (--state.missing > 0) return;
    state.missing = state.arrivals;
    state.phase ^= 1;
    wake_sleepers(&barrier);
}

void mbarrier_wait(uint64_t &barrier, uint32_t parity)
{
    barrier_state &state = state_of(barrier);
    while (state.phase == parity) {
        box_copy *copy = copy_for(&barrier);
        if (!copy) {
            sleep_on(&barrier);
            continue;
        }
        state.copy_started.acquire();
        land(*copy);
        *copy = {};
        mbarrier_arrive(barrier);
    }
    state.ends[parity].acquire();
}

void copy_box(void *shared, uint32_t bytes, const CUtensorMap &map, uint32_t column, uint32_t row,
              uint64_t &barrier)
{
    if (bytes != reinterpret_cast<const tensor &>(map).box_rows * sizeof(slab_row))
        fail("deadlock: a barrier expects other bytes than a box has");
    require_slab(shared, bytes);
    box_copy *copy = copy_for(nullptr);
    if (!copy) fail("too many copies in flight");
    IF_TSAN(__tsan_write_range(shared, bytes));
    fill_with_nan(shared, bytes);
    *copy = {&barrier, shared, &map, column, row};
    state_of(barrier).copy_started.release();
    wake_sleepers(&barrier);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **funcPtr, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult *)
{
    if (strcmp(symbol, "cuTensorMapEncodeTiled") != 0) fail("that function of the driver is not emulated");
    *funcPtr = reinterpret_cast<void *>(encode_tiled);
    return cudaSuccess;
}
