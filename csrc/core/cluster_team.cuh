// The blocks of a cluster as one team, on compute capability 9.0.
#pragma once

#include <cooperative_groups.h>

#include "core/gpu_team.cuh"

namespace torchops {

struct ClusterTeam : BlocksTeam<ClusterTeam> {
  using BlocksTeam::BlocksTeam;

  __device__ __forceinline__ void sync() const {
#if __CUDA_ARCH__ >= 900
    cooperative_groups::this_cluster().sync();
#endif
  }

  // Leaves every thread with the combination of all their values.
  template <class S, int N, class Operation>
  __device__ __forceinline__ void combine(S (&values)[N], const Operation& operation) const {
#if __CUDA_ARCH__ >= 900
    __shared__ S of_block[N];
    own_block().combine(values, operation);
    auto cluster = cooperative_groups::this_cluster();
    for (int n = 0; n < N && threadIdx.x == 0; ++n) of_block[n] = values[n];
    cluster.sync();
    TORCHOPS_UNROLL
    for (int n = 0; n < N; ++n)
      values[n] = cluster.map_shared_rank(of_block, threadIdx.x & (blocks - 1))[n];
    GpuTeam{blocks, 0}.combine(values, operation);
    cluster.sync();
#endif
  }
};

}  // namespace torchops
