/* The twins of kernels/cuda/hopper.cuh, which includes this file and says what each one does. */
#pragma once

#undef __grid_constant__
#define __grid_constant__ // NOLINT(bugprone-reserved-identifier)

namespace emulator
{
/* `slab_rows` is 0 unless b is transposed. */
void start_wgmma(float (*sums)[4], uint32_t groups, const uint4 &a, const slab_row *rows, uint32_t step,
                 uint32_t slab_rows);
void wait_for_wgmma(uint32_t pending_groups);
} // namespace emulator

constexpr bool HAS_WGMMA = true;

DEVICE_INLINE void show_copies_to_wgmma()
{
}

DEVICE_INLINE void wgmma_fence()
{
}

template <class Registers> DEVICE_INLINE void pin(Registers &)
{
}

template <uint32_t Groups>
DEVICE_INLINE void wgmma_m64k16(float (&sums)[Groups][4], const uint4 &a, const slab_row *rows, uint32_t step)
{
    emulator::start_wgmma(sums, Groups, a, rows, step, 0);
}

template <uint32_t Groups>
DEVICE_INLINE void wgmma_m64k16_trans(float (&sums)[Groups][4], const uint4 &a, const slab_row *rows,
                                      uint32_t slab_rows)
{
    emulator::start_wgmma(sums, Groups, a, rows, 0, slab_rows);
}

void wgmma_commit();

template <int Pending> DEVICE_INLINE void wgmma_wait()
{
    emulator::wait_for_wgmma(Pending);
}

void mbarrier_init(uint64_t &barrier, uint32_t arrivals);
void mbarrier_arrive(uint64_t &barrier);
void mbarrier_wait(uint64_t &barrier, uint32_t parity);
void copy_box(void *shared, uint32_t bytes, const CUtensorMap &map, uint32_t column, uint32_t row,
              uint64_t &barrier);
