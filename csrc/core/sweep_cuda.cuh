// Chooses the GPU kernel for a sweep.
#pragma once

#include "core/channel_teams.cuh"
#include "core/sweep_kernel.cuh"

namespace torchops {

namespace detail {

template <class Map, class Prologue>
void run_by_columns(const Gpu& gpu, const MapSweep<Map>& job, const Prologue& prologue) {
  const Sweep& sweep = job.sweep;
  with_storage(sweep.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int V = kSweepPack<Map, T>;
    const bool flat = kIsFlat<Map> && sweep.rows * sweep.channels == 1 &&
                      std::all_of(sweep.spacings, sweep.spacings + Map::inputs,
                                  [](const Spacing& spacing) { return spacing.is_even(); });
    const bool whole_packs = (sweep.columns() % V == 0 || (flat && sweep.inner > V)) &&
                             !(kHasParts<Map> && has_short_channels(sweep, V));
    const auto go = [&](auto pack) {
      if constexpr (kIsFlat<Map>) {
        if (flat) return launch_flat<Map, T, pack>(gpu, job);
      }
      launch_sweep<Map, T, pack>(gpu, job, prologue, sweep.columns());
    };
    if (whole_packs && allows_packs(sweep, V) && has_packed_rows(sweep, V)) return go(Int<V>{});
    if constexpr (V > 1 && Map::parameters > 0 && !kHasParts<Map>) {
      if (const int rows = rows_to_join(sweep, V); rows > 1)
        return launch_sweep<Map, T, V>(gpu, job, prologue, rows * sweep.channels, rows);
    }
    // The width of gates is often only even.
    if constexpr (V > 2 && Map::input_parts(1) > 1) {
      if (sweep.columns() % 2 == 0 && allows_packs(sweep, 2)) return go(Int<2>{});
    }
    go(Int<1>{});
  });
}

}  // namespace detail

template <class Map>
void run(const Gpu& gpu, const MapSweep<Map>& job) {
  // A map that only sums has too little work for a team's edges and barriers.
  if constexpr (Map::sums > 0 && Map::outputs > 0 && !kHasParts<Map>) {
    if (job.summing && detail::try_channel_teams(gpu, job, detail::NoSecondMap{}, NoPrologue{}))
      return;
  }
  detail::run_by_columns(gpu, job, NoPrologue{});
}

}  // namespace torchops
