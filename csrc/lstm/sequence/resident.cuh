// What the two kinds of warps of a resident walk share.
#pragma once

#include <cuda_awbarrier_primitives.h>

#include <cuda/ptx>

#include "core/tensor_cores.cuh"
#include "lstm/sequence/exchange.cuh"
#include "lstm/sequence/resident_plan.h"

namespace torchops {

// A tensor that the walk reads, and the bytes of each of its rows.
struct Stream {
  const char* data;
  int bytes;
};

// Blocks along x are a group's members, and those along y the groups of both directions.
struct Residence {
  static constexpr int kMostStreams = 12;

  ResidentPlan plan;
  uint4* weights;
  char* factors;  // [groups, 2, sets, factor_bytes]
  uint4* sums;    // [groups, 2, rows, parties], with layer norm
  int party_lanes, parties;
  Stream streams[kMostStreams];
  int stream_count;

  __device__ __forceinline__ int direction() const { return blockIdx.y >= plan.groups ? 1 : 0; }

  // From `factors`.
  __device__ __forceinline__ int factors_of(const Round& round, int set) const {
    return ((2 * blockIdx.y + round.buffer()) * plan.sets + set) * plan.factor_bytes;
  }
};

// One kind of warp announces that a set's values are written, and the other awaits them.
enum class Handover : int { factors = 0, partial_sums = 2 };

__device__ __forceinline__ uint64_t* barrier_of(Handover what, int set) {
  return shared_memory<uint64_t>() + static_cast<int>(what) + set;
}

__device__ __forceinline__ void open_handovers() {
  for (int set = 0; set < 2; ++set) {
    __mbarrier_init(barrier_of(Handover::factors, set), kCellThreads);
    __mbarrier_init(barrier_of(Handover::partial_sums, set), kProductThreads);
  }
}

__device__ __forceinline__ void announce(Handover what, int set) {
  __mbarrier_arrive(barrier_of(what, set));
}

__device__ __forceinline__ void await(Handover what, int set, unsigned round) {
#if __CUDA_ARCH__ >= 900
  while (!cuda::ptx::mbarrier_try_wait_parity(barrier_of(what, set), round & 1)) {
  }
#else
  while (!cuda::ptx::mbarrier_test_wait_parity(barrier_of(what, set), round & 1)) {
  }
#endif
}

}  // namespace torchops
