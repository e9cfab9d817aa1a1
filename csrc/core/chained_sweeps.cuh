// Chooses the GPU kernels for a sweep with a prologue, and for two chained sweeps.
#pragma once

#include "core/held_channels.cuh"
#include "core/held_pixels.cuh"
#include "core/small_channels.cuh"
#include "core/sweep_cuda.cuh"

namespace torchops {

namespace detail {

// In one launch if it can, and else in a launch for each part.
template <class First, class Second, class Prologue>
void run_by_channels(const Gpu& gpu, const MapSweep<First>& first, const Second& second,
                     const Prologue& prologue, bool allows_teams) {
  if ((allows_teams && try_channel_teams(gpu, first, second, prologue)) ||
      try_small_channels(gpu, first, second, prologue))
    return;
  if constexpr (kHasPrologue<Prologue>) {
    run_by_columns(gpu, first, prologue);
  } else {
    run(gpu, first);
  }
  if constexpr (!std::is_same_v<Second, NoSecondMap>) run(gpu, second);
}

}  // namespace detail

template <class Map, class Prologue>
void run(const Gpu& gpu, const PreparedSweep<Map, Prologue>& prepared) {
  constexpr int64_t kMostForTeams = 1 << 22;
  const auto& [job, prologue] = prepared;
  detail::run_by_channels(gpu, job, detail::NoSecondMap{}, prologue,
                          job.sweep.rows * job.sweep.columns() <= kMostForTeams);
}

template <class First, class Second, class Prologue>
void run(const Gpu& gpu, const ChainedSweeps<First, Second, Prologue>& job) {
  // Maps on dual numbers have too many operands to keep.
  if constexpr (Second::inputs <= 2) {
    const bool only_sums = job.first.sweep.outputs[0].data == nullptr;
    if (only_sums && (detail::try_held_channels(gpu, job) || detail::try_held_pixels(gpu, job)))
      return;
  }
  detail::run_by_channels(gpu, job.first, job.second, job.prologue, /*allows_teams=*/true);
}

}  // namespace torchops
