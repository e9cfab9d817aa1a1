// Chooses the GPU kernels for a sweep with a prologue, and for two chained sweeps.
#pragma once

#include "core/held_channels.cuh"
#include "core/held_pixels.cuh"
#include "core/small_channels.cuh"
#include "core/sweep_cuda.cuh"

namespace torchops {

template <class Map, class Prologue>
void run(const Gpu& gpu, const PreparedSweep<Map, Prologue>& prepared) {
  constexpr int64_t kMostForOneLaunch = 1 << 22;
  const auto& [job, prologue] = prepared;
  if (job.sweep.rows * job.sweep.columns() <= kMostForOneLaunch &&
      detail::try_channel_teams(gpu, job, detail::NoSecondMap{}, prologue))
    return;
  if (detail::try_small_channels(gpu, job, detail::NoSecondMap{}, prologue)) return;
  for_each(gpu, job.sweep.groups * job.sweep.channels, prologue);
  run(gpu, job);
}

template <class First, class Second, class Prologue>
void run(const Gpu& gpu, const ChainedSweeps<First, Second, Prologue>& job) {
  // Maps on dual numbers have too many operands to keep.
  if constexpr (Second::inputs <= 2) {
    const bool only_sums = job.first.sweep.outputs[0].data == nullptr;
    if (only_sums && (detail::try_held_channels(gpu, job) || detail::try_held_pixels(gpu, job)))
      return;
  }
  if (detail::try_channel_teams(gpu, job.first, job.second, job.prologue) ||
      detail::try_small_channels(gpu, job.first, job.second, job.prologue))
    return;
  if constexpr (!std::is_same_v<Prologue, NoPrologue>)
    for_each(gpu, job.first.sweep.channels, job.prologue);
  run(gpu, job.first);
  run(gpu, job.second);
}

}  // namespace torchops
