// The element-wise kernel on the GPU. A thread keeps one pack of columns, and so its parameters and
// sums, while it walks down the rows. Packs may straddle channels, so odd planes stay 16 bytes
// wide.
#pragma once

#include "core/cuda.cuh"
#include "core/sweep.h"

namespace torchops {
namespace detail {

constexpr int kSweepThreads = 256;

struct GpuTiling {
  int across, down;  // threads
  int64_t columns;
  int64_t last_row_columns;  // a flat tensor is cut into rows, of which the last may be short
  int leftovers;             // its last elements, which fill no pack
  int period;                // if rows were joined, the channels of each
  bool singly;               // whether each column of a pack loads its own parameters
  int block_rows;
  bool finishes;  // whether a block holds whole sums
  Divisor by_across, by_tiles, by_splits, by_inner;
  PartialSums partials;
  bool runs_prologue = false;  // whether blocks run it for their own channels
};

// Maps with many operands take narrower packs, to stay within their registers.
template <class Map, class T>
constexpr int kSweepPack = Map::inputs + Map::parameters + Map::sums <= 7 ? kPackSize<T>
                           : sizeof(T) == 8                               ? 1
                                                                          : 4;

template <class Map, class T, int V>
constexpr int kRowsAhead = std::clamp<int>((V == 1 ? 56 : 72) / (Map::inputs * V * sizeof(T)), 1,
                                           V == 1 && Map::inputs < 3 ? 8 : 4);

template <int Order, class R>
__device__ __noinline__ Activated<R> activate_one(Activation kind, R x) {
  Activated<R> result{};
  with_activation(
      kind, [&](const auto& function) { result = Activated<R>::template of<Order>(function, x); });
  return result;
}

// Only the activations of real networks are inlined, which keeps kernels small.
template <int Order, class R, int V>
__device__ __forceinline__ void activate(Activation kind, const R (&x)[V],
                                         Activated<R> (&result)[V]) {
  const auto all = [&](const auto& function) {
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) result[v] = Activated<R>::template of<Order>(function, x[v]);
  };
  if constexpr (std::is_same_v<R, float>) {
    if (with_common_curve(kind, all)) return;
    if (kind == Activation::leaky) return with_activation(Activation::leaky, all);
    if (kind == Activation::linear) return with_activation(Activation::linear, all);
    if (kind == Activation::relu) return with_activation(Activation::relu, all);
  }
  TORCHOPS_UNROLL
  for (int v = 0; v < V; ++v) result[v] = activate_one<Order>(kind, x[v]);
}

// Maps one pack of each input, with parameters_of(v), and calls add(v, sum, term) for its terms.
template <class Map, class T, int V, class Parameters, class Add>
__device__ __forceinline__ void map_pack(const Map& map, const Pack<T, V> (&packs)[Map::inputs],
                                         const Parameters& parameters_of,
                                         RealOf<T> (&out)[slots(Map::outputs)][V], const Add& add) {
  using R = RealOf<T>;
  R in[V][Map::inputs];
  TORCHOPS_UNROLL
  for (int i = 0; i < V * Map::inputs; ++i) in[i % V][i / V] = widen(packs[i / V], i % V);
  Activated<R> activated[V];
  if constexpr (Map::order != kNoActivation) {
    R arguments[V];
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) arguments[v] = map.argument(in[v], parameters_of(v));
    activate<Map::order>(map.activation, arguments, activated);
  }
  TORCHOPS_UNROLL
  for (int v = 0; v < V; ++v) {
    R results[slots(Map::outputs)] = {};
    R terms[slots(Map::sums)];
    map(in[v], parameters_of(v), activated[v], results, terms);
    TORCHOPS_UNROLL
    for (int n = 0; n < Map::outputs; ++n) out[n][v] = results[n];
    TORCHOPS_UNROLL
    for (int n = 0; n < Map::sums; ++n) add(v, n, terms[n]);
  }
}

__device__ __forceinline__ int64_t channel_of(const Sweep& sweep, const GpuTiling& tiling,
                                              int64_t column) {
  return tiling.columns <= INT_MAX ? tiling.by_inner.quotient(static_cast<int>(column))
                                   : column / sweep.inner;
}

// A pack holds adjacent channels from `at` on, or else two, with `in_first` columns in the first.
template <class T, int N, bool Spaced = false, int V, class R>
__device__ __forceinline__ void read_parameters(const Sweep& sweep, int64_t at, int in_first,
                                                R (&values)[V][slots(N)]) {
  TORCHOPS_UNROLL
  for (int n = 0; n < N; ++n) {
    R loaded[V] = {};
    const auto load = [&](const auto& reader) {
      if (Spaced && n == 0) return reader.load(sweep.parameter_spacing.offset(at), loaded);
      if (V == 1 || sweep.inner == 1) return reader.load(at, loaded);
      const R first = reader[at];
      const R second = reader[at + (in_first < V)];
      TORCHOPS_UNROLL
      for (int v = 0; v < V; ++v) loaded[v] = v < in_first ? first : second;
    };
    const Input source{sweep.parameters[n].data};
    if (source.value != nullptr)
      sizeof(T) == 2 && sweep.parameters[n].dtype == kDTypeOf<T> ? load(Reader<R, T>(source))
                                                                 : load(Reader<R, R>(source));
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) values[v][n] = loaded[v];
  }
}

template <class T, bool Spaced = false, class Map, int V, class R>
__device__ __forceinline__ void load_parameters(const MapSweep<Map>& job, int64_t at, int in_first,
                                                R (&values)[V][slots(Map::parameters)]) {
  read_parameters<T, Map::parameters, Spaced>(job.sweep, at, in_first, values);
  if constexpr (Map::prepares) {
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) job.map.prepare(values[v]);
  }
}

// For a pack of any channels. Those of joined rows start again after `period`.
template <class T, class Map, int V, class R>
__device__ __forceinline__ void load_parameters_singly(const MapSweep<Map>& job, int64_t at,
                                                       int in_first, int period,
                                                       R (&values)[V][slots(Map::parameters)]) {
  if (period > 0) at = static_cast<int>(at) % period;
  TORCHOPS_UNROLL
  for (int v = 0; v < V; ++v) {
    R one[1][slots(Map::parameters)];
    load_parameters<T>(job, at, 1, one);
    if (--in_first == 0) {
      in_first = static_cast<int>(job.sweep.inner);
      at = at + 1 == period ? 0 : at + 1;
    }
    TORCHOPS_UNROLL
    for (int n = 0; n < Map::parameters; ++n) values[v][n] = one[0][n];
  }
}

// Adds up a block's sums: first down its rows of threads, then along each channel's columns.
template <class Map, class R, int V>
__device__ __forceinline__ void reduce_block(const Map& map, const Sweep& sweep,
                                             const GpuTiling& tiling, int group, int split,
                                             int tile, int y, R (&sums)[V][Map::sums],
                                             R* partials) {
  constexpr int N = Map::sums;
  R* exchange = shared_memory<R>();  // [N, threads, V]
  const auto slot = [&](int n, int thread) { return exchange + (n * kSweepThreads + thread) * V; };
  const auto publish = [&] {
    TORCHOPS_UNROLL
    for (int i = 0; i < N * V; ++i) slot(i / V, threadIdx.x)[i % V] = sums[i % V][i / V];
  };
  for (int height = tiling.down; height > 1;) {
    const int kept = (height + 1) / 2;
    if (y >= kept && y < height) publish();
    __syncthreads();
    if (y + kept < height) {
      TORCHOPS_UNROLL
      for (int i = 0; i < N * V; ++i)
        sums[i % V][i / V] += slot(i / V, threadIdx.x + kept * tiling.across)[i % V];
    }
    height = kept;
  }
  const int64_t first = tile * tiling.partials.tile_columns;
  const int columns = static_cast<int>(min(tiling.columns - first, tiling.partials.tile_columns));
  R* target = partials + tiling.partials.at(group, split, tile, 0) * N;
  if (y == 0) publish();
  __syncthreads();

  const int64_t first_channel = channel_of(sweep, tiling, first);
  const int channels =
      static_cast<int>(channel_of(sweep, tiling, first + columns - 1) - first_channel) + 1;
  const int lanes = sweep.inner < 16 ? 1 : sweep.inner < 256 ? 8 : kWarp;
  for (int base = 0; base < channels; base += blockDim.x / lanes) {
    const int64_t channel = first_channel + base + threadIdx.x / lanes;
    const int begin =
        static_cast<int>(min(max(channel * sweep.inner - first, int64_t{0}), int64_t{columns}));
    const int end = static_cast<int>(min((channel + 1) * sweep.inner - first, int64_t{columns}));
    R totals[N] = {};
    for (int i = begin + threadIdx.x % lanes; i < end; i += lanes) {
      TORCHOPS_UNROLL
      for (int n = 0; n < N; ++n) totals[n] += slot(n, 0)[i];
    }
    sum_over_lanes(totals, lanes);
    if (begin >= end || threadIdx.x % lanes != 0) continue;
    if (tiling.finishes) {
      map.finish(sweep, group * sweep.channels + channel, totals);
    } else {
      TORCHOPS_UNROLL
      for (int n = 0; n < N; ++n) target[channel * N + n] = totals[n];
    }
  }
}

template <class Map, class T>
__device__ __forceinline__ void map_leftover(const MapSweep<Map>& job, int64_t at) {
  using R = RealOf<T>;
  Pack<T, 1> inputs[Map::inputs] = {};
  TORCHOPS_UNROLL
  for (int n = 0; n < Map::inputs; ++n) {
    if (const T* data = job.sweep.inputs[n].template as<T>()) inputs[n] = {data[at]};
  }
  R outputs[Map::outputs][1];
  map_pack(
      job.map, inputs, [](int /*v*/) -> const R* { return nullptr; }, outputs,
      [](int /*v*/, int /*n*/, R /*term*/) {});
  TORCHOPS_UNROLL
  for (int n = 0; n < Map::outputs; ++n) {
    if (T* data = job.sweep.outputs[n].template as<T>()) store(data + at, outputs[n]);
  }
}

// Blocks that share a channel all store the same values, and each then reads its own.
template <class Prologue>
__device__ __forceinline__ void run_prologue(const Sweep& sweep, const GpuTiling& tiling, int group,
                                             int tile, const Prologue& prologue) {
  const int64_t first = tile * tiling.partials.tile_columns;
  const int64_t last = min(first + tiling.partials.tile_columns, tiling.columns) - 1;
  for (int64_t channel = channel_of(sweep, tiling, first) + threadIdx.x;
       channel <= channel_of(sweep, tiling, last); channel += blockDim.x)
    prologue(tiling.period > 0 ? channel % tiling.period : group * sweep.channels + channel);
  __syncthreads();
}

// Only a `Spaced` instance, which takes single elements, reads operands whose spacing is not dense.
template <class Map, class T, int V, bool Spaced, class Prologue>
__global__ void __launch_bounds__(kSweepThreads)
    sweep_kernel(const __grid_constant__ MapSweep<Map> job,
                 const __grid_constant__ GpuTiling tiling,
                 const __grid_constant__ Prologue prologue, RealOf<T>* partials) {
  using R = RealOf<T>;
  constexpr int kAhead = kRowsAhead<Map, T, V>;
  const Sweep& sweep = job.sweep;
  if constexpr (kIsFlat<Map> && V > 1) {
    if (blockIdx.x == 0 && threadIdx.x < tiling.leftovers) {
      const int64_t packed = (sweep.rows - 1) * tiling.columns + tiling.last_row_columns;
      map_leftover<Map, T>(job, packed + threadIdx.x);
    }
  }
  int group = blockIdx.x;
  const int tile = tiling.by_tiles.split(group);
  const int split = tiling.by_splits.split(group);
  int y = threadIdx.x;
  const int x = tiling.by_across.split(y);
  const int64_t column = (int64_t{tile} * tiling.across + x) * V;
  const int64_t first_row = int64_t{split} * tiling.block_rows;
  const int rows = static_cast<int>(min(
      sweep.rows - (column >= tiling.last_row_columns) - first_row, int64_t{tiling.block_rows}));
  R sums[V][slots(Map::sums)] = {};
  if (Map::sums > 0) let_next_kernel_start();
  if constexpr (kHasPrologue<Prologue>) {
    if (tiling.runs_prologue) run_prologue(sweep, tiling, group, tile, prologue);
  }
  if (y < tiling.down && column < tiling.columns) {
    // The block's corner is uniform, and positions within a block fit 32 bits.
    const int64_t top = group * sweep.rows + first_row;
    const int64_t origin = top * tiling.columns;
    const auto address = [&](const auto& operand, int parts, int row, int64_t offset) {
      auto* data = operand.template as<T>();
      if constexpr (!kHasParts<Map>)
        return data + (top * operand.pitch + offset) + row * operand.pitch;
      const auto pitch = static_cast<unsigned>(tiling.columns) * parts;
      return shifted(data + (origin * parts + tile * tiling.partials.tile_columns),
                     row * pitch + x * V);
    };
    R parameters[V][slots(Map::parameters)];
    Pack<T, V> packs[kAhead][Map::inputs] = {};
    int64_t offsets[Map::inputs];
    TORCHOPS_UNROLL
    for (int n = 0; n < Map::inputs; ++n)
      offsets[n] = Spaced ? sweep.spacings[n].offset(column) : column;
    const auto load = [&](int row) {
      TORCHOPS_UNROLL
      for (int n = 0; n < Map::inputs; ++n) {
        if (sweep.inputs[n].data == nullptr) continue;
        TORCHOPS_UNROLL
        for (int u = 0; u < kAhead; ++u) {
          packs[u][n] = load_pack<V>(address(sweep.inputs[n], Map::input_parts(n),
                                             min(row + u * tiling.down, rows - 1), offsets[n]));
        }
      }
    };
    if (y < rows) load(y);
    if constexpr (Map::parameters > 0) {
      const int64_t channel = channel_of(sweep, tiling, column);
      const auto in_first = static_cast<int>(min((channel + 1) * sweep.inner - column, int64_t{V}));
      const int64_t at = group * sweep.channels + channel;
      if (V > 1 && !kHasParts<Map> && tiling.singly) {
        load_parameters_singly<T>(job, at, in_first, tiling.period, parameters);
      } else {
        load_parameters<T, Spaced>(job, at, in_first, parameters);
      }
    }
#pragma unroll 1
    for (int row = y; row < rows;) {
      TORCHOPS_UNROLL
      for (int u = 0; u < kAhead; ++u, row += tiling.down) {
        if (u > 0 && row >= rows) break;
        R out[slots(Map::outputs)][V];
        map_pack(
            job.map, packs[u], [&](int v) { return parameters[v]; }, out,
            [&](int v, int n, R term) { sums[v][n] += term; });
        TORCHOPS_UNROLL
        for (int n = 0; n < Map::outputs; ++n) {
          if (sweep.outputs[n].data != nullptr)
            store(address(sweep.outputs[n], Map::output_parts(n), row, column), out[n]);
        }
      }
      if (row < rows) load(row);
    }
  }
  if constexpr (Map::sums > 0) {
    if (job.summing) reduce_block(job.map, sweep, tiling, group, split, tile, y, sums, partials);
  }
}

// Threads along x take channels, and those along y share a channel's partial sums. Where rows were
// joined, a channel has several `copies`.
template <class Map, class R>
__global__ void __launch_bounds__(512)
    finish_sweep_kernel(const __grid_constant__ MapSweep<Map> job, PartialSums layout, int copies,
                        const R* partials) {
  constexpr int N = Map::sums;
  const Sweep& sweep = job.sweep;
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const bool active = index < sweep.groups * sweep.channels;
  const int64_t group = index / sweep.channels;
  const int64_t channel = index - group * sweep.channels;
  const int64_t first_tile = layout.first_tile(sweep, channel);
  const auto tiles = static_cast<unsigned>(layout.last_tile(sweep, channel) - first_tile + 1);
  const unsigned count = active ? tiles * layout.splits : 0;
  R totals[N] = {};
  wait_for_previous_kernel();
  TORCHOPS_ROLLED
  for (int copy = 0; copy < copies; ++copy) {
    const int64_t seen = channel + copy * sweep.channels;
    const int64_t first = copy == 0 ? first_tile : layout.first_tile(sweep, seen);
#pragma unroll 4
    for (unsigned i = threadIdx.y; i < count; i += blockDim.y) {
      const R* partial = partials + layout.at(group, i / tiles, first + i % tiles, seen) * N;
      TORCHOPS_UNROLL
      for (int n = 0; n < N; ++n) totals[n] += partial[n];
    }
  }
  R* exchange = shared_memory<R>() + (threadIdx.y * blockDim.x + threadIdx.x) * N;
  for (int half = blockDim.y / 2; half > 0; half /= 2) {
    TORCHOPS_UNROLL
    for (int n = 0; n < N; ++n) {
      if (threadIdx.y >= half && threadIdx.y < 2 * half) exchange[n] = totals[n];
    }
    __syncthreads();
    TORCHOPS_UNROLL
    for (int n = 0; n < N; ++n) {
      if (threadIdx.y < half) totals[n] += exchange[half * blockDim.x * N + n];
    }
  }
  if (active && threadIdx.y == 0) job.map.finish(sweep, index, totals);
}

struct SweepShape {
  int pack, rows_ahead;
  bool has_parameters, summing;
  int resident;
};

GpuTiling gpu_tiling(const Sweep& sweep, const SweepShape& shape);
bool is_dense(const Sweep& sweep);
bool allows_packs(const Sweep& sweep, int pack);
// Whether a pack may hold more than two channels that are not single columns.
inline bool has_short_channels(const Sweep& sweep, int pack) {
  return sweep.inner > 1 && sweep.inner < pack;
}
bool has_packed_rows(const Sweep& sweep, int pack);

// How many rows of single channels must be joined to fill whole packs, or zero if they cannot.
int rows_to_join(const Sweep& sweep, int pack);
Sweep with_joined_rows(Sweep sweep, int rows);

// A row of the kernel is `joined` rows of the sweep.
template <class Map, class T, int V, class Prologue>
void launch_sweep(const Gpu& gpu, const MapSweep<Map>& given, const Prologue& prologue,
                  int64_t last_row_elements, int joined = 1) {
  using R = RealOf<T>;
  const MapSweep<Map>& job =
      joined == 1 ? given
                  : MapSweep<Map>{given.map, with_joined_rows(given.sweep, joined), given.summing};
  const Sweep& sweep = job.sweep;
  constexpr bool kMayBeSpaced = V == 1 && !kHasParts<Map>;
  const auto kernel = is_dense(sweep) ? sweep_kernel<Map, T, V, false, Prologue>
                                      : sweep_kernel<Map, T, V, kMayBeSpaced, Prologue>;
  const size_t shared = job.summing ? sizeof(R) * Map::sums * kSweepThreads * V : 0;
  const int64_t elements = sweep.groups * sweep.rows * sweep.columns();
  const bool large = elements > gpu.multiprocessors * kSweepThreads * V;
  const int resident = job.summing && large ? resident_blocks(gpu, kernel, kSweepThreads, shared)
                                            : 4 * gpu.multiprocessors;
  GpuTiling tiling =
      gpu_tiling(sweep, {V, kRowsAhead<Map, T, V>, Map::parameters > 0, job.summing, resident});
  tiling.last_row_columns = last_row_elements / V * V;
  tiling.leftovers = static_cast<int>(last_row_elements % V);
  tiling.period = joined == 1 ? 0 : static_cast<int>(given.sweep.channels);
  tiling.singly = joined > 1 || has_short_channels(sweep, V);
  tiling.finishes = tiling.finishes && joined == 1;
  const PartialSums& layout = tiling.partials;
  const bool second_stage = job.summing && !tiling.finishes;
  const auto partials =
      second_stage ? allocate_scratch(gpu, sizeof(R) * Map::sums * layout.size(sweep)) : nullptr;
  const Grid grid{sweep.groups * layout.splits * layout.tiles,
                  static_cast<unsigned>(round_up(tiling.across * tiling.down, kWarp)), shared};
  if constexpr (kHasPrologue<Prologue>) {
    // That spares the host a launch, but delays each wave of blocks.
    tiling.runs_prologue = grid.blocks <= resident && elements <= 32 * kSmallSweep;
    if (!tiling.runs_prologue) for_each(gpu, sweep.groups * given.sweep.channels, prologue);
  }
  launch(gpu, kernel, grid, job, tiling, prologue, static_cast<R*>(partials.get()));
  if constexpr (Map::sums > 0) {
    if (!second_stage) return;
    const int adders =
        power_of_two_for(layout.splits * ceil_div(sweep.inner, layout.tile_columns) / 4, 128);
    const dim3 threads(std::max(128 / adders, 4), adders);
    launch(gpu, finish_sweep_kernel<Map, R>,
           {ceil_div(sweep.groups * given.sweep.channels, threads.x), threads,
            sizeof(R) * Map::sums * threads.x * adders, 1, /*overlapped=*/true},
           given, layout, joined, static_cast<const R*>(partials.get()));
  }
}

// Tensors that are one even run, of at least a pack, are cut into rows.
template <class Map, class T, int V>
void launch_flat(const Gpu& gpu, MapSweep<Map> job) {
  Sweep& sweep = job.sweep;
  const int64_t count = sweep.inner;
  const int64_t packed = count / V * V;
  sweep.inner = std::min<int64_t>(packed, kSweepThreads * V);
  sweep.rows = ceil_div(packed, sweep.inner);
  for (int n = 0; n < Sweep::kMost; ++n) {
    sweep.inputs[n].pitch = sweep.inner * sweep.spacings[n].steps[0];
    sweep.outputs[n].pitch = sweep.inner;
  }
  launch_sweep<Map, T, V>(gpu, job, NoPrologue{}, count - (sweep.rows - 1) * sweep.inner);
}

}  // namespace detail

}  // namespace torchops
