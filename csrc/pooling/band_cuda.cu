// Mᵀg for planar layouts and odd channel counts, at a cost per window instead of per input cell.
//
// A block sums a contiguous band of the input in shared memory. Windows that are a whole extent
// apart never meet, so they fall into a few classes, which add one after another: no atomics, and
// a fixed order. Positions outside the band are dropped, so wrong offsets can do no harm.
#include "core/span.cuh"
#include "pooling/strips.cuh"

namespace torchops {
namespace {

constexpr int kThreads = 256;
constexpr int kBandBytes = 28 * 1024;  // of sums, or up to twice that for a band of two strides
constexpr int kMostClasses = 32;

// An axis as the windows of one class see it.
struct ClassAxis {
  int period;  // windows between two of a class
  Divisor members;
  int window_step, cell_step;  // of one window, in the output and in the input
};

// Bands are whole planes, or else runs along the slowest axis of one plane.
struct Bands {
  Strips<int> grid;
  int axis;  // 0 depth, 1 height, 2 width
  int planes, length, count;
  int input_unit, output_unit;
  int most_windows;  // along the axis
  ClassAxis classes[3];
  Divisor by_count, by_inner, by_kernel_width, by_kernel_height, by_stride;
  int values_offset, offsets_offset, bytes;
};

TORCHOPS_INLINE const PoolAxis<int>& axis_of(const Strips<int>& grid, int axis) {
  return axis == 0 ? grid.depth : axis == 1 ? grid.height : grid.width;
}

Bands bands_for(const Pool& pool) {
  Bands bands{Strips<int>(pool, 1, 1, 1, 1)};
  const Strips<int>& grid = bands.grid;
  bands.axis = grid.depth.input * grid.depth.output > 1     ? 0
               : grid.height.input * grid.height.output > 1 ? 1
                                                            : 2;
  const PoolAxis<int>& axis = axis_of(grid, bands.axis);
  bands.input_unit = grid.input_plane / axis.input;
  bands.output_unit = grid.output_plane / axis.output;
  const int sum_bytes = greater(size_of(pool.dtype), 4);
  const int cells = kBandBytes / sum_bytes;
  const int fitting =
      std::max(cells / bands.input_unit, std::min(2 * axis.stride, 2 * cells / bands.input_unit));
  bands.count = ceil_div(axis.input, std::max(fitting, 1));
  bands.length = ceil_div(axis.input, bands.count);
  bands.planes = bands.count > 1
                     ? 1
                     : std::clamp<int64_t>(cells / std::max(grid.input_plane, grid.output_plane), 1,
                                           pool.outer);
  bands.most_windows =
      bands.count == 1
          ? axis.output
          : std::min((bands.length + axis.extent() - 2) / axis.stride + 1, axis.output);
  int window_step = grid.inner;
  int cell_step = grid.inner;
  for (int i = 2; i >= 0; --i) {
    const PoolAxis<int>& each = axis_of(grid, i);
    const int windows = i == bands.axis ? bands.most_windows : each.output;
    const int period = std::min(ceil_div(each.extent(), each.stride), windows);
    bands.classes[i] = {period, Divisor(ceil_div(windows, period)), window_step,
                        cell_step * each.stride};
    window_step *= each.output;
    cell_step *= each.input;
  }
  bands.by_count = Divisor(bands.count);
  bands.by_inner = Divisor(grid.inner);
  bands.by_kernel_width = Divisor(grid.width.kernel);
  bands.by_kernel_height = Divisor(grid.height.kernel);
  bands.by_stride = Divisor(axis.stride);
  const int64_t windows = int64_t{bands.planes} * bands.most_windows * bands.output_unit;
  const int64_t sums = span_bytes(
      sum_bytes * (int64_t{bands.planes} * bands.length * bands.input_unit + 2 * kPackBytes));
  const int64_t values = span_bytes(windows * size_of(pool.dtype));
  bands.bytes = static_cast<int>(std::min<int64_t>(sums + values + span_bytes(windows), INT_MAX));
  bands.values_offset = static_cast<int>(sums);
  bands.offsets_offset = static_cast<int>(sums + values);
  return bands;
}

// Writes sums[0, count) to result[0, count). They are equally far from a pack's boundary.
template <class T>
__device__ __forceinline__ void write_band(const RealOf<T>* sums, T* result, int lead, int count) {
  constexpr int V = kPackSize<T>;
  const int head = min((V - lead) % V, count);
  const int tail = head + (count - head) / V * V;
  for (int i = head + threadIdx.x * V; i < tail; i += kThreads * V) {
    RealOf<T> pack[V];
    Reader<RealOf<T>, RealOf<T>>(sums, nullptr).load(i, pack);
    store(shifted(result, i), pack);
  }
  const int i = threadIdx.x < V ? threadIdx.x : tail + threadIdx.x - V;
  if (i < (threadIdx.x < V ? head : count)) result[i] = narrow<T>(sums[i]);
}

// `Deep` has a third axis, and `Interleaved` more than one channel.
template <class T, bool Deep, bool Interleaved, bool AllTies>
__global__ void __launch_bounds__(kThreads)
    pool_band_kernel(const __grid_constant__ Bands bands,
                     const __grid_constant__ PoolScatter args) {
  using R = RealOf<T>;
  const Strips<int>& grid = bands.grid;
  const PoolAxis<int>& axis = axis_of(grid, bands.axis);
  int plane = blockIdx.x;
  const int start = bands.by_count.split(plane) * bands.length;
  plane *= bands.planes;
  const int planes = min(bands.planes, static_cast<int>(args.outer) - plane);
  const int length = min(bands.length, axis.input - start);
  if (length <= 0) return;
  const int first_window =
      bands.by_stride.quotient(max(start + axis.padding - axis.extent() + axis.stride, 0));
  const int windows =
      max(min(bands.by_stride.quotient(start + length - 1 + axis.padding) + 1, axis.output) -
              first_window,
          0);
  const int first_output = plane * grid.output_plane + first_window * bands.output_unit;
  const int outputs = planes * windows * bands.output_unit;
  const auto* values = reinterpret_cast<const T*>(
      fetch_span<kThreads>(shared_memory() + bands.values_offset, args.values,
                           int64_t{first_output} * sizeof(T), outputs * sizeof(T)));
  const auto* offsets = reinterpret_cast<const uint8_t*>(fetch_span<kThreads>(
      shared_memory() + bands.offsets_offset, args.offsets, first_output, outputs));

  const int first_cell = plane * grid.input_plane + start * bands.input_unit;
  const unsigned cells = planes * length * bands.input_unit;
  const int lead = first_cell % kPackSize<T>;
  R* sums = shared_memory<R>() + lead;
  for (int i = threadIdx.x; i * kPackSize<R> < lead + static_cast<int>(cells); i += kThreads)
    shared_memory<uint4>()[i] = {};
  // From a window's corner to each of its cells; counted from the band's first window and cell.
  __shared__ int distances[kMostByteCells];
  static_assert(kThreads == kMostByteCells);
  int tap = threadIdx.x;
  const int x = bands.by_kernel_width.split(tap) * grid.width.dilation - grid.width.padding;
  const int y = bands.by_kernel_height.split(tap) * grid.height.dilation - grid.height.padding;
  distances[threadIdx.x] =
      grid.input_at(min(tap, grid.depth.kernel - 1) * grid.depth.dilation - grid.depth.padding, y,
                    x, 0) +
      (first_window * axis.stride - start) * bands.input_unit;
  finish_fetches();

  const ClassAxis& deep = bands.classes[0];
  const ClassAxis& down = bands.classes[1];
  const ClassAxis& across = bands.classes[2];
  const int items =
      planes * deep.members.divisor * down.members.divisor * across.members.divisor * grid.inner;
  const int limits[] = {bands.axis == 0 ? windows : grid.depth.output,
                        bands.axis == 1 ? windows : grid.height.output,
                        bands.axis == 2 ? windows : grid.width.output};
  for (int z0 = 0; z0 < deep.period; ++z0) {
    for (int y0 = 0; y0 < down.period; ++y0) {
      for (int x0 = 0; x0 < across.period; ++x0) {
#pragma unroll 1
        for (int item = threadIdx.x; item < items; item += kThreads) {
          int rest = item;
          const int c = Interleaved ? bands.by_inner.split(rest) : 0;
          const int x = across.members.split(rest) * across.period + x0;
          const int y = down.members.split(rest) * down.period + y0;
          const int z = Deep ? deep.members.split(rest) * deep.period + z0 : 0;
          if (x >= limits[2] || y >= limits[1] || (Deep && z >= limits[0])) continue;
          const int window = rest * grid.output_plane + z * deep.window_step +
                             y * down.window_step + x * across.window_step + c;
          const auto add = [&, value = widen(values[window])](unsigned cell) {
            if (cell < cells) sums[cell] += value;
          };
          const int corner = rest * grid.input_plane + z * deep.cell_step + y * down.cell_step +
                             x * across.cell_step + c;
          add(corner + distances[offsets[window]]);
          if constexpr (AllTies) {
            // Ties are rare, so they are first looked for without regard to the padding.
            const T* input = shifted(static_cast<const T*>(args.input), first_cell);
            const R maximum = widen(static_cast<const T*>(args.output)[first_output + window]);
            const int chosen = corner + distances[offsets[window]];
            bool tied = false;
#pragma unroll 9
            for (int cell = 0; cell < args.cells(); ++cell) {
              const unsigned at = corner + distances[cell];
              tied |= (widen(*shifted(input, min(at, cells - 1))) == maximum) & (at != chosen) &
                      (at < cells);
            }
            if (!tied) continue;
            const int origin = rest * grid.input_plane + c - start * bands.input_unit;
            for_each_tie(grid, input + origin, z + (bands.axis == 0 ? first_window : 0),
                         y + (bands.axis == 1 ? first_window : 0),
                         x + (bands.axis == 2 ? first_window : 0), maximum, -1, [&](int cell) {
                           if (origin + cell != chosen) add(origin + cell);
                         });
          }
        }
        __syncthreads();
      }
    }
  }
  write_band(sums, static_cast<T*>(args.result) + first_cell, lead, cells);
}

}  // namespace

bool try_bands(const Gpu& gpu, const PoolScatter& args) {
  constexpr int kMostBytes = 96 * 1024;
  if (!is_small(args) || args.cells() > kMostByteCells) return false;
  const Bands bands = bands_for(args);
  const auto& [deep, down, across] = bands.classes;
  if (bands.bytes > kMostBytes || int64_t{deep.period} * down.period * across.period > kMostClasses)
    return false;
  const Grid grid{ceil_div(args.outer, bands.planes) * bands.count, kThreads,
                  static_cast<size_t>(bands.bytes)};
  with_storage(args.dtype, [&](auto type) {
    using T = decltype(type);
    const bool is_deep = bands.axis == 0;
    const auto kernel = args.input != nullptr ? pool_band_kernel<T, true, true, true>
                        : args.inner > 1 ? (is_deep ? pool_band_kernel<T, true, true, false>
                                                    : pool_band_kernel<T, false, true, false>)
                                         : (is_deep ? pool_band_kernel<T, true, false, false>
                                                    : pool_band_kernel<T, false, false, false>);
    launch(gpu, kernel, grid, bands, args);
  });
  return true;
}

}  // namespace torchops
