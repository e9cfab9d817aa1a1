// Threads that share a sum: a few lanes of a warp, or a whole block.
#pragma once

#include "core/cuda.cuh"
#include "core/math.h"

namespace torchops {

constexpr int kMostTeamThreads = 512;

// The sums and maxima of a team that has `each` and `combine`.
template <class Team>
struct Reducing {
  template <class S, int N, class Body>
  __device__ __forceinline__ void sum(int count, S (&sums)[N], const Body& body) const {
    team().each(count, [&](auto i) {
      S terms[N];
      body(i, terms);
      TORCHOPS_UNROLL
      for (int n = 0; n < N; ++n) sums[n] += terms[n];
    });
    team().combine(sums, [](const S& a, const S& b) { return a + b; });
  }

  template <class R, class Body>
  __device__ __forceinline__ R largest(int count, const Body& body) const {
    R best[1] = {-infinity<R>()};
    team().each(count, [&](auto i) { best[0] = fmax(best[0], body(i)); });
    team().combine(best, [](R a, R b) { return fmax(a, b); });
    return best[0];
  }

 private:
  __device__ __forceinline__ const Team& team() const { return static_cast<const Team&>(*this); }
};

struct GpuTeam : Reducing<GpuTeam> {
  int size, rank;

  __device__ __forceinline__ GpuTeam(int size, int rank) : size(size), rank(rank) {}

  template <class Body>
  __device__ __forceinline__ void each(int count, const Body& body) const {
#pragma unroll 2
    for (int i = rank; i < count; i += size) body(i);
  }

  __device__ __forceinline__ void sync() const { size > kWarp ? __syncthreads() : __syncwarp(); }
  __device__ __forceinline__ bool leads() const { return rank == 0; }

  // Leaves every thread of the team with the combination of all their values.
  template <class S, int N, class Operation>
  __device__ __forceinline__ void combine(S (&values)[N], const Operation& operation) const {
    const auto over_lanes = [&](int lanes) {
      for (int distance = lanes / 2; distance > 0; distance /= 2) {
        TORCHOPS_UNROLL
        for (int n = 0; n < N; ++n)
          values[n] = operation(values[n], shuffle_xor(values[n], distance));
      }
    };
    if (size < kWarp) return over_lanes(size);
    over_lanes(kWarp);
    if (size == kWarp) return;
    __shared__ S by_warp[N][kMostTeamThreads / kWarp];
    const int warps = size / kWarp;
    TORCHOPS_UNROLL
    for (int n = 0; n < N; ++n) {
      if (rank % kWarp == 0) by_warp[n][rank / kWarp] = values[n];
    }
    __syncthreads();
    TORCHOPS_UNROLL
    for (int n = 0; n < N; ++n) values[n] = by_warp[n][rank & (warps - 1)];
    __syncthreads();
    over_lanes(warps);
  }
};

// What the teams of several adjacent blocks share.
template <class Team>
struct BlocksTeam : Reducing<Team> {
  int blocks, size, rank;

  __device__ __forceinline__ explicit BlocksTeam(int blocks)
      : blocks(blocks),
        size(blocks * blockDim.x),
        rank(blockIdx.x % blocks * blockDim.x + threadIdx.x) {}

  template <class Body>
  __device__ __forceinline__ void each(int count, const Body& body) const {
#pragma unroll 4
    for (int i = rank; i < count; i += size) body(i);
  }

  __device__ __forceinline__ bool leads() const { return rank == 0; }

  static __device__ __forceinline__ GpuTeam own_block() {
    return {static_cast<int>(blockDim.x), static_cast<int>(threadIdx.x)};
  }
};

}  // namespace torchops
