// Chained sweeps over channels-last images in one launch. Rows stream through shared memory, and
// the second sweep goes backwards: first over those that are still there, then over those in L2.
#pragma once

#include "core/held_packs.cuh"
#include "core/sweep_kernel.cuh"

namespace torchops::detail {

constexpr int kPixelThreads = 512;

template <class First>
constexpr int kPixelsAhead = 8 / First::inputs;

struct PixelTiling {
  int inputs, depth;  // a thread keeps `depth` rows of each input
  int down;
  int adder_bits;  // of the lanes that add up one channel

  Divisor by_across;
};

// Adds up the sums of all threads, and finishes each channel.
template <class Map, int V>
__device__ __forceinline__ void finish_over_grid(const MapSweep<Map>& job,
                                                 const PixelTiling& tiling,
                                                 const float (&own)[Map::sums][V],
                                                 float* partials) {
  constexpr int N = Map::sums;
  const int channels = static_cast<int>(job.sweep.channels);
  float* exchange = shared_memory<float>() + tiling.depth * tiling.inputs * kPixelThreads * 4;
  TORCHOPS_UNROLL
  for (int n = 0; n < N; ++n) store(exchange + (n * kPixelThreads + threadIdx.x) * V, own[n]);
  __syncthreads();
  for (int i = threadIdx.x; i < channels * N; i += kPixelThreads) {
    const float* column = exchange + i % N * kPixelThreads * V + i / N;
    float total = 0;
#pragma unroll 8
    for (int y = 0; y < tiling.down; ++y) total += column[y * channels];
    partials[(i / N * gridDim.x + blockIdx.x) * N + i % N] = total;
  }
  sync_grid();
  const int teams = (kPixelThreads >> tiling.adder_bits) * gridDim.x;
  const int adders = 1 << tiling.adder_bits;
  for (int first = 0; first < channels; first += teams) {
    const int channel = first + (threadIdx.x >> tiling.adder_bits) * gridDim.x + blockIdx.x;
    const int rank = channel < channels ? threadIdx.x & (adders - 1) : gridDim.x;
    float totals[N] = {};
#pragma unroll 5
    for (int block = rank; block < gridDim.x; block += adders) {
      const auto partial = load_pack<N>(partials + (channel * gridDim.x + block) * N);
      TORCHOPS_UNROLL
      for (int n = 0; n < N; ++n) totals[n] += partial.at[n];
    }
    sum_over_lanes(totals, adders);
    if (rank == 0) job.map.finish(job.sweep, channel, totals);
  }
  sync_grid();
}

template <class First, class Second, class Prologue, class T>
__global__ void __launch_bounds__(kPixelThreads, 1)
    held_pixels_kernel(const __grid_constant__ ChainedSweeps<First, Second, Prologue> job,
                       const __grid_constant__ PixelTiling tiling, float* partials) {
  constexpr int V = kPackSize<T>;
  constexpr int kAhead = kPixelsAhead<First>;
  const HeldPacks<T, kPixelThreads> held{tiling.inputs};
  int y = threadIdx.x;
  const int column = tiling.by_across.split(y) * V;
  const int first_row = blockIdx.x * tiling.down + y;
  const int stride = gridDim.x * tiling.down;
  const int rows = static_cast<int>(job.first.sweep.rows);
  const int steps = y < tiling.down ? ceil_div(rows - first_row, stride) : 0;
  const auto address = [&](const auto& operand, int step) {
    return operand.template as<T>() + (first_row + step * stride) * operand.pitch + column;
  };
  const auto fetch = [&](int step, int slot, int inputs) {
    if (step >= 0 && step < steps)
      held.fetch(job.second, slot, inputs, [&](const auto& input) { return address(input, step); });
    end_fetch_batch();
  };
  const auto next = [&](int slot) { return slot + 1 == tiling.depth ? 0 : slot + 1; };

  int fetched = 0;
  int free_slot = 0;
  const auto fetch_next = [&] {
    fetch(fetched, free_slot, fetched + tiling.depth >= steps ? tiling.inputs : First::inputs);
    ++fetched;
    free_slot = next(free_slot);
  };
  TORCHOPS_ROLLED
  for (int n = 0; n < kAhead; ++n) fetch_next();
  if constexpr (kHasPrologue<Prologue>) {
    spread_over_grid(static_cast<int>(job.first.sweep.channels), job.prologue);
    sync_grid();
  }
  int slot = 0;
  {
    float parameters[V][slots(First::parameters)];
    load_parameters<T>(job.first, column, V, parameters);
    float sums[First::sums][V] = {};
    TORCHOPS_ROLLED
    for (int step = 0; step < steps; ++step, slot = next(slot)) {
      finish_own_fetches<kAhead - 1>();
      Pack<T, V> packs[First::inputs];
      held.read(job.first, slot, packs);
      float unused[slots(First::outputs)][V];
      map_pack(
          job.first.map, packs, [&](int v) { return parameters[v]; }, unused,
          [&](int v, int n, float term) { sums[n][v] += term; });
      fetch_next();
    }
    finish_over_grid(job.first, tiling, sums, partials);
  }
  float parameters[V][slots(Second::parameters)];
  load_parameters<T>(job.second, column, V, parameters);
  TORCHOPS_ROLLED
  for (int step = steps - 1; step >= 0; --step) {
    slot = (slot == 0 ? tiling.depth : slot) - 1;
    finish_own_fetches<kAhead - 1>();
    Pack<T, V> packs[Second::inputs];
    held.read(job.second, slot, packs);
    float out[1][V];
    map_pack(
        job.second.map, packs, [&](int v) { return parameters[v]; }, out,
        [](int /*v*/, int /*n*/, float /*term*/) {});
    store(address(job.second.sweep.outputs[0], step), out[0]);
    fetch(step - tiling.depth, slot, tiling.inputs);
  }
}

// Returns false, having done nothing, if the shape does not suit. The first map has no outputs.
template <class First, class Second, class Prologue>
bool try_held_pixels(const Gpu& gpu, const ChainedSweeps<First, Second, Prologue>& job) {
  constexpr int kMostSteps = 2048;  // of one thread, which bounds its rounding error
  constexpr int kLayerBytes = kPixelThreads * kPackBytes;
  const Sweep& sweep = job.first.sweep;
  const int pack = kPackBytes / size_of(sweep.dtype);
  if (sweep.dtype == DType::float64 || sweep.groups > 1 || sweep.inner > 1 ||
      sweep.channels % pack != 0 || sweep.channels > kPixelThreads * pack)
    return false;
  for (const Sweep* stage : {&sweep, &job.second.sweep}) {
    if (!allows_packs(*stage, pack) || !has_packed_rows(*stage, pack)) return false;
  }
  const int across = static_cast<int>(sweep.channels) / pack;
  const int down = kPixelThreads / across;
  const int64_t blocks = std::min<int64_t>(ceil_div(sweep.rows, 2 * down), gpu.multiprocessors);
  const int64_t steps = ceil_div(sweep.rows, blocks * down);
  const int inputs = held_inputs<First>(job.second);
  const int exchange_bytes = First::sums * kPixelThreads * pack * sizeof(float);
  const int most_depth = (gpu.shared_bytes - exchange_bytes) / (kLayerBytes * inputs);
  if (steps > kMostSteps || most_depth < kPixelsAhead<First>) return false;
  const int depth = static_cast<int>(std::clamp<int64_t>(steps, kPixelsAhead<First>, most_depth));
  const auto partials =
      allocate_scratch(gpu, sizeof(float) * First::sums * sweep.channels * blocks);
  const Grid grid{blocks, kPixelThreads,
                  static_cast<size_t>(depth * inputs * kLayerBytes + exchange_bytes)};
  bool launched = false;
  with_narrow_storage(sweep.dtype, [&](auto type) {
    launched =
        launch_together(gpu, held_pixels_kernel<First, Second, Prologue, decltype(type)>, grid, job,
                        PixelTiling{inputs, depth, down,
                                    __builtin_ctz(power_of_two_for(blocks / 4)), Divisor(across)},
                        static_cast<float*>(partials.get()));
  });
  return launched;
}

}  // namespace torchops::detail
