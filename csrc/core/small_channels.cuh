// The element-wise kernel for small tensors of any type and spacing, where a launch costs more than
// the work. A team takes a whole channel through its prologue, its sums and a second map.
#pragma once

#include "core/channel_teams.cuh"

namespace torchops::detail {

template <class Map, class R>
__device__ __forceinline__ void walk_elements(const MapSweep<Map>& job, const GpuTeam& team,
                                              int channel, Divisor by_inner,
                                              R (&sums)[slots(Map::sums)]) {
  const Sweep& sweep = job.sweep;
  R parameters[1][slots(Map::parameters)];
  TORCHOPS_UNROLL
  for (int n = 0; n < Map::parameters; ++n) {
    const auto& [data, dtype] = sweep.parameters[n];
    const int64_t at = n == 0 ? sweep.parameter_spacing.offset(channel) : channel;
    parameters[0][n] = data == nullptr ? 0 : load_as<R>(data, dtype, at);
  }
  if constexpr (Map::prepares) job.map.prepare(parameters[0]);
  const auto channels = static_cast<int>(sweep.channels);
  const int group = channel / channels;
  team.each(static_cast<int>(sweep.rows * sweep.inner), [&](int row) {
    const int column = (channel - group * channels) * by_inner.divisor + by_inner.split(row);
    row += group * static_cast<int>(sweep.rows);
    Pack<R, 1> inputs[Map::inputs] = {};
    TORCHOPS_UNROLL
    for (int n = 0; n < Map::inputs; ++n) {
      const auto& [data, pitch] = sweep.inputs[n];
      if (data != nullptr)
        inputs[n] = {load_as<R>(data, sweep.dtype, row * pitch + sweep.spacings[n].offset(column))};
    }
    R outputs[slots(Map::outputs)][1];
    map_pack(
        job.map, inputs, [&](int /*v*/) { return parameters[0]; }, outputs,
        [&](int /*v*/, int n, R term) { sums[n] += term; });
    TORCHOPS_UNROLL
    for (int n = 0; n < Map::outputs; ++n) {
      const auto& [data, pitch] = sweep.outputs[n];
      if (data != nullptr) store_as(data, sweep.dtype, row * pitch + column, outputs[n][0]);
    }
  });
}

template <class First, class Second, class Prologue, class R>
__global__ void __launch_bounds__(kMostTeamThreads)
    small_channels_kernel(const __grid_constant__ MapSweep<First> first,
                          const __grid_constant__ Second second,
                          const __grid_constant__ Prologue prologue, Divisor by_inner) {
  const GpuTeam team{static_cast<int>(blockDim.x), static_cast<int>(threadIdx.x)};
  const int channel = blockIdx.x;
  if (team.leads()) prologue(channel);
  team.sync();
  R sums[First::sums] = {};
  walk_elements(first, team, channel, by_inner, sums);
  team.combine(sums, [](R a, R b) { return a + b; });
  if (team.leads()) first.map.finish(first.sweep, channel, sums);
  if constexpr (!std::is_same_v<Second, NoSecondMap>) {
    team.sync();
    R none[1];
    walk_elements(second, team, channel, by_inner, none);
  }
}

// Returns false, having done nothing, if the tensors are not small.
template <class First, class Second, class Prologue>
bool try_small_channels(const Gpu& gpu, const MapSweep<First>& first, const Second& second,
                        const Prologue& prologue) {
  constexpr int64_t kMostElements = 1 << 19, kMostChannels = 4096, kMostOfThread = 32;
  const Sweep& sweep = first.sweep;
  const int64_t channels = sweep.groups * sweep.channels;
  const int64_t count = sweep.rows * sweep.inner;
  if (channels * count > kMostElements || channels > kMostChannels ||
      count > kMostOfThread * kMostTeamThreads)
    return false;
  const int threads = std::max(power_of_two_for(count / 2, kMostTeamThreads), kWarp);
  with_real(sweep.dtype, [&](auto real) {
    launch(gpu, small_channels_kernel<First, Second, Prologue, decltype(real)>,
           {channels, static_cast<unsigned>(threads)}, first, second, prologue,
           Divisor(sweep.inner));
  });
  return true;
}

}  // namespace torchops::detail
