// Any number of blocks as one team. They are part of a cooperative launch, all of whose teams make
// the same calls.
#pragma once

#include <cooperative_groups.h>

#include "core/gpu_team.cuh"

namespace torchops {

struct GridTeam : BlocksTeam<GridTeam> {
  // What a team can combine at once: one real or dual scalar.
  using Slot = Dual<double>;
  // Two rows of slots take turns, so that no block overwrites what another has yet to read.
  static constexpr int kSlotsOfBlock = 2;

  Slot* slots;
  mutable int turn = 0;

  __device__ __forceinline__ GridTeam(int blocks, Slot* slots) : BlocksTeam(blocks), slots(slots) {}

  // Leaves every thread with the combination of all their values. `blocks` is a power of two.
  template <class S, class Operation>
  __device__ __forceinline__ void combine(S (&value)[1], const Operation& operation) const {
    own_block().combine(value, operation);
    S* parts = reinterpret_cast<S*>(slots + (turn ^= 1) * gridDim.x);
    if (threadIdx.x == 0) parts[blockIdx.x] = value[0];
    cooperative_groups::this_grid().sync();
    parts += blockIdx.x / blocks * blocks;
    const int lanes = lesser(blocks, kWarp);
    value[0] = parts[threadIdx.x % lanes];
    for (int part = threadIdx.x % lanes + lanes; part < blocks; part += lanes)
      value[0] = operation(value[0], parts[part]);
    GpuTeam{lanes, 0}.combine(value, operation);
  }
};

}  // namespace torchops
