#include "tests/cuda/emulator/grid.h"

#include <numeric>
#include <utility>
#include <vector>

#include "tests/cuda/emulator/device.h"
#include "tests/cuda/emulator/fiber.h"
#include "tests/cuda/emulator/hopper.h"
#include "tests/cuda/emulator/sanitizers.h"
#include "tests/cuda/emulator/shared_memory.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator
{
emulator_load load;

namespace
{
struct thread {
    fiber context;
    uint3 index;
    uint32_t number;
    const void *sleeps_on;
};

/* A meeting that repeats. Meetings alternate between two points, so that a thread which has already
 * reached the next one is not taken to be ordered before those that are still leaving this one. */
struct meeting {
    sync_point points[2];
    uint32_t round, arrived;
};

struct warp {
    meeting at_syncwarp;
    uint32_t arrived;
    warp_combiner combine;
    void *operands[WARP_LANES];
};

/* Runs one block at a time. Nothing orders two multiprocessors, so TSan sees races between blocks too. */
struct multiprocessor {
    const kernel_launch *kernel; /* Null while it is free. */
    uint3 block_index;
    uint32_t thread_count, unfinished_threads;
    bool ahead;                      /* The kernel before this one has yet to run. */
    thread *held[MAX_BLOCK_THREADS]; /* In await_earlier_kernels. */
    uint32_t held_count;
    bool has_awaited;
    thread threads[MAX_BLOCK_THREADS];
    warp warps[MAX_BLOCK_THREADS / WARP_LANES];
    meeting at_barrier, at_block_end;
    int barrier_line;
    shared_memory shared;
    hopper_state hopper;
};

/* Two take turns with a launch's blocks, while a third may hold a block of the next launch. */
multiprocessor multiprocessors[3], *unit;
fiber host;
thread *running;
sync_point earlier_kernels;

/* A stack, so that one warp runs as far ahead of the others as the kernel's barriers let it. */
thread *ready[MAX_BLOCK_THREADS];
uint32_t ready_count;

emulator_order chosen_order, launch_order;

uint32_t random_below(uint32_t limit)
{
    static uint64_t state;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return static_cast<uint32_t>((state >> 32) * limit >> 32);
}

/* Rearranges ascending items into the launch's order, to be taken from the back. */
template <class Item> void arrange(Item *items, uint32_t count)
{
    if (launch_order == EMULATOR_FORWARD) {
        for (uint32_t i = 0; i < count / 2; i++) std::swap(items[i], items[count - 1 - i]);
    } else if (launch_order == EMULATOR_RANDOM) {
        for (uint32_t left = count; left > 1; left--) std::swap(items[left - 1], items[random_below(left)]);
    }
}

void wake(uint32_t first, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) ready[ready_count + i] = &unit->threads[first + i];
    arrange(ready + ready_count, count);
    ready_count += count;
}

void switch_away(fiber &from)
{
    if (ready_count == 0) {
        if (unit->unfinished_threads > 0 && unit->held_count == 0)
            fail("deadlock: a thread skipped a barrier or a warp's operation");
        fiber_switch(from, host);
        return;
    }
    running = ready[--ready_count];
    threadIdx = running->index;
    if (&running->context != &from) fiber_switch(from, running->context);
}

/* Returns once `count` threads, numbered from `first`, have arrived. */
void meet(meeting &place, uint32_t first, uint32_t count)
{
    sync_point &point = place.points[place.round % 2];
    point.release();
    if (++place.arrived == count) {
        place.arrived = 0;
        place.round++;
        wake(first, count);
    }
    switch_away(running->context);
    point.acquire();
}

void run_thread()
{
    for (;;) {
        meeting &end = unit->at_block_end;
        end.points[(end.round + 1) % 2].acquire();
        unit->kernel->thread_body();
        require_no_copies_in_flight();
        require_no_products_in_flight();
        end.points[end.round % 2].release();
        if (--unit->unfinished_threads == 0) {
            require_no_boxes_in_flight();
            end.round++;
        }
        switch_away(running->context);
    }
}

uint3 index_in(dim3 extent, uint32_t number)
{
    return {number % extent.x, number / extent.x % extent.y, number / extent.x / extent.y};
}

uint32_t count_of(dim3 extent)
{
    return extent.x * extent.y * extent.z;
}

multiprocessor *unit_of(const kernel_launch *kernel)
{
    for (multiprocessor &on : multiprocessors) {
        if (on.kernel == kernel) return &on;
    }
    return nullptr;
}

multiprocessor &claim_unit(const kernel_launch &kernel)
{
    if (!host.stack) fiber_adopt_caller(host);
    multiprocessor &on = *unit_of(nullptr);
    on.kernel = &kernel;
    on.thread_count = count_of(kernel.shape.block);
    on.has_awaited = false;
    for (uint32_t number = 0; number < on.thread_count; number++) {
        thread &member = on.threads[number];
        if (!member.context.stack) fiber_create(member.context, run_thread);
        member.index = index_in(kernel.shape.block, number);
        member.number = number;
    }
    shared_begin_launch(on.shared, kernel.shape.shared_bytes, kernel.shared_limit_bytes);
    for (sync_point &point : on.at_block_end.points) point.release();
    return on;
}

void free_unit(multiprocessor &on)
{
    for (sync_point &point : on.at_block_end.points) point.acquire();
    on.kernel = nullptr;
}

void run_ready_threads(multiprocessor &on)
{
    gridDim = on.kernel->shape.grid;
    blockDim = on.kernel->shape.block;
    blockIdx = on.block_index;
    shared_select(on.shared);
    const uint64_t earlier_products = load.products;
    switch_away(host);
    load.busiest_block_products = max(load.busiest_block_products, load.products - earlier_products);
}

void start_block(multiprocessor &on, uint32_t number)
{
    unit = &on;
    on.block_index = index_in(on.kernel->shape.grid, number);
    on.unfinished_threads = on.thread_count;
    shared_begin_block(on.shared);
    wake(0, on.thread_count);
    run_ready_threads(on);
}

void resume_block(multiprocessor &on)
{
    unit = &on;
    on.ahead = false;
    while (on.held_count > 0) ready[ready_count++] = on.held[--on.held_count];
    if (ready_count > 0) run_ready_threads(on);
}
} // namespace

void give_head_start(const kernel_launch &kernel)
{
    multiprocessor &on = claim_unit(kernel);
    on.ahead = true;
    start_block(on, 0);
}

void run_grid(const kernel_launch &kernel)
{
    launch_order = chosen_order;
    if (launch_order == EMULATOR_MIXED) launch_order = emulator_order(EMULATOR_FORWARD + random_below(3));
    earlier_kernels.release();

    multiprocessor *started = unit_of(&kernel);
    multiprocessor *const units[2] = {started ? started : &claim_unit(kernel), &claim_unit(kernel)};
    const uint32_t first_block = started ? 1 : 0, block_count = count_of(kernel.shape.grid) - first_block;
    std::vector<uint32_t> blocks(block_count);
    std::iota(blocks.begin(), blocks.end(), first_block);
    arrange(blocks.data(), block_count);

    if (started) resume_block(*started);
    for (uint32_t i = 0; i < block_count; i++)
        start_block(*units[(first_block + i) % 2], blocks[block_count - 1 - i]);
    if (kernel.shape.early && !units[0]->has_awaited && !units[1]->has_awaited)
        fail("no thread of an early launch awaited the kernels before it");
    for (multiprocessor *on : units) free_unit(*on);
    counts.kernels++;
}

uint32_t thread_number()
{
    return running->number;
}

uint32_t lane()
{
    return running->number % WARP_LANES;
}

hopper_state &block_hopper()
{
    return unit->hopper;
}

void sleep_on(const void *cause)
{
    running->sleeps_on = cause;
    switch_away(running->context);
}

void wake_sleepers(const void *cause)
{
    for (uint32_t number = 0; number < unit->thread_count; number++) {
        if (unit->threads[number].sleeps_on != cause) continue;
        unit->threads[number].sleeps_on = nullptr;
        wake(number, 1);
    }
}

void block_barrier(int line)
{
    if (unit->at_barrier.arrived == 0) unit->barrier_line = line;
    if (unit->barrier_line != line) fail("threads of one block wait at different barriers");
    meet(unit->at_barrier, 0, unit->thread_count);
}

void warp_collective(warp_combiner combine, void *operands)
{
    warp &own = unit->warps[running->number / WARP_LANES];
    if (own.arrived > 0 && own.combine != combine) fail("lanes of one warp are in different operations");
    own.combine = combine;
    own.operands[lane()] = operands;
    if (++own.arrived == WARP_LANES) {
        own.arrived = 0;
        combine(own.operands);
        wake(running->number - lane(), WARP_LANES);
    }
    switch_away(running->context);
}
} // namespace emulator

using namespace emulator;

void emulator_set_order(emulator_order order)
{
    chosen_order = order;
}

emulator_load emulator_take_load(void)
{
    return std::exchange(load, {});
}

void await_earlier_kernels()
{
    unit->has_awaited = true;
    if (unit->ahead) {
        unit->held[unit->held_count++] = running;
        switch_away(running->context);
    }
    earlier_kernels.acquire();
}

void __syncwarp(uint32_t mask) // NOLINT(bugprone-reserved-identifier)
{
    if (mask != ALL_LANES) fail("only whole warps are emulated");
    meet(unit->warps[running->number / WARP_LANES].at_syncwarp, running->number - lane(), WARP_LANES);
}
