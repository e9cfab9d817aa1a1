// The element-wise kernel again, for sums over channels that are runs of memory. A team of threads
// (a few lanes, a block or a cluster) takes a whole channel, so it needs no second stage, and can
// go on to a second map while the channel is still in the cache.
#pragma once

#include "core/channel_pieces.cuh"
#include "core/gpu_team.cuh"

namespace torchops::detail {

// A size of zero declines.
struct TeamTiling {
  int size, size_bits, blocks;
  ChannelPieces pieces;
};

TeamTiling team_tiling(const Gpu& gpu, const ChannelPieces& pieces, const Sweep& sweep);

template <class Map, class T, int V>
__device__ __forceinline__ void walk_channel(const MapSweep<Map>& job, const TeamTiling& tiling,
                                             int channel, int rank, bool active, bool backwards,
                                             float (&sums)[slots(Map::sums)]) {
  constexpr int kAhead = Map::inputs > 2                                        ? 1
                         : Map::inputs == 1 || Map::sums == 0 || sizeof(T) == 4 ? 4
                                                                                : 2;
  ChannelMap<Map, T> map(job, channel);
  map.prepare();
  const int count = tiling.pieces.count;
#pragma unroll 1
  for (int item = rank; active && item < count; item += kAhead * tiling.size) {
    Pack<T, V> packs[kAhead][Map::inputs] = {};
    Piece<T> pieces[kAhead];
    TORCHOPS_UNROLL
    for (int u = 0; u < kAhead; ++u) {
      const int number = min(item + u * tiling.size, count - 1);
      pieces[u] = Piece<T>(tiling.pieces, channel, backwards ? count - 1 - number : number);
    }
    TORCHOPS_UNROLL
    for (int n = 0; n < Map::inputs; ++n) {
      if (job.sweep.inputs[n].data == nullptr) continue;
      TORCHOPS_UNROLL
      for (int u = 0; u < kAhead; ++u)
        packs[u][n] = load_pack<V>(pieces[u].in(job.sweep.inputs[n]));
    }
    TORCHOPS_UNROLL
    for (int u = 0; u < kAhead; ++u) {
      if (u > 0 && item + u * tiling.size >= count) break;
      map(packs[u], pieces[u], sums);
    }
  }
}

struct NoSecondMap {};

template <class First, class Second, class Prologue, class T>
__global__ void __launch_bounds__(kMostTeamThreads, 2)
    channel_teams_kernel(const __grid_constant__ MapSweep<First> first,
                         const __grid_constant__ Second second,
                         const __grid_constant__ Prologue prologue,
                         const __grid_constant__ TeamTiling tiling, RealOf<T>* partials) {
  using R = RealOf<T>;
  constexpr int V = kPackSize<T>;
  const GpuTeam team{min(tiling.size, static_cast<int>(blockDim.x)),
                     static_cast<int>(threadIdx.x) & (tiling.size - 1)};
  const int rank = static_cast<int>(global_thread()) & (tiling.size - 1);
  const bool active = global_thread() >> tiling.size_bits < first.sweep.channels;
  const int channel = active ? static_cast<int>(global_thread() >> tiling.size_bits) : 0;
  // The blocks of a cluster all store the same values, and each then reads its own.
  if constexpr (kHasPrologue<Prologue>) {
    if (team.leads() && active) prologue(channel);
    team.sync();
  }
  R sums[First::sums] = {};
  walk_channel<First, T, V>(first, tiling, channel, rank, active, false, sums);
  team.combine(sums, [](R a, R b) { return a + b; });
#if __CUDA_ARCH__ >= 900
  if (tiling.blocks > 1) {
    if (team.leads()) store(partials + blockIdx.x * round_up(First::sums, 4), sums);
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    TORCHOPS_UNROLL
    for (int n = 0; n < First::sums; ++n) {
      sums[n] = 0;
      for (int block = 0; team.leads() && block < tiling.blocks; ++block) {
        sums[n] += partials[(channel * tiling.blocks + block) * round_up(First::sums, 4) + n];
      }
    }
  }
#endif
  if (team.leads() && active) first.map.finish(first.sweep, channel, sums);
  if constexpr (!std::is_same_v<Second, NoSecondMap>) {
    team.sync();
    R none[1];
    walk_channel<decltype(second.map), T, V>(second, tiling, channel, rank, active, true, none);
  }
}

// Returns false, having done nothing, if the shape does not suit teams.
template <class First, class Second, class Prologue>
bool try_channel_teams(const Gpu& gpu, const MapSweep<First>& first, const Second& second,
                       const Prologue& prologue) {
  const Sweep& sweep = first.sweep;
  const ChannelPieces pieces(sweep);
  if (pieces.count == 0) return false;
  if constexpr (!std::is_same_v<Second, NoSecondMap>) {
    if (ChannelPieces(second.sweep).count == 0) return false;
  }
  const TeamTiling tiling = team_tiling(gpu, pieces, sweep);
  if (tiling.size == 0) return false;
  const int threads = std::clamp(tiling.size, tiling.size > kWarp ? 0 : 128, kMostTeamThreads);
  Grid grid{ceil_div(sweep.channels * tiling.size, threads), static_cast<unsigned>(threads)};
  grid.cluster = tiling.blocks;
  const auto partials =
      tiling.blocks > 1
          ? allocate_scratch(gpu, sizeof(float) * round_up(First::sums, 4) * grid.blocks)
          : nullptr;
  with_narrow_storage(sweep.dtype, [&](auto type) {
    launch(gpu, channel_teams_kernel<First, Second, Prologue, decltype(type)>, grid, first, second,
           prologue, tiling, static_cast<float*>(partials.get()));
  });
  return true;
}

}  // namespace torchops::detail
