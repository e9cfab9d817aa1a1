// The team for softmaxes whose elements are not adjacent.
#pragma once

#include "core/gpu_team.cuh"

namespace torchops {

// Threads along y share a softmax whose elements lie `stride` apart; those along x take its
// neighbours. Its indices are thus multiples of the stride.
struct ColumnTeam : Reducing<ColumnTeam> {
  int stride;

  __device__ __forceinline__ explicit ColumnTeam(int stride) : stride(stride) {}

  template <class Body>
  __device__ __forceinline__ void each(int count, const Body& body) const {
#pragma unroll 4
    for (int i = threadIdx.y; i < count; i += blockDim.y) body(int64_t{i} * stride);
  }

  template <class S, class Operation>
  static __device__ __forceinline__ void combine(S (&value)[1], const Operation& operation) {
    if (blockDim.y == 1) return;
    S* parts = shared_memory<S>() + threadIdx.x;
    parts[threadIdx.y * blockDim.x] = value[0];
    __syncthreads();
    value[0] = parts[0];
#pragma unroll 1
    for (int y = 1; y < blockDim.y; ++y) value[0] = operation(value[0], parts[y * blockDim.x]);
    __syncthreads();
  }
};

template <class T>
Grid column_grid(int64_t count, int across, int sharers) {
  return {ceil_div(count, across), dim3(across, sharers),
          sizeof(Dual<RealOf<T>>) * across * sharers};
}

}  // namespace torchops
