// Large windows of stride 1, as a pass along the rows and a pass down the columns, which meet in
// shared memory. The first maximum of the first row that holds one is the first in the window.
#include "pooling/strips.cuh"

namespace torchops {
namespace {

constexpr int kThreads = 256;
constexpr int kGroup = 4;  // adjacent windows, which share all but their first and last few cells

// A block takes planes × rows × columns × channels of what it writes.
struct Tiling {
  PoolAxis<int> height, width;
  int outer, inner;
  int planes, rows, columns, channels;
  int halo;  // the most rows (forward) or columns (backward) of what it reads
  Divisor channel_tiles, column_tiles, row_tiles;
  Divisor by_channels, by_columns, by_rows, by_halo, by_groups;
  int64_t blocks;
};

struct Tile {
  int plane, top, left, channel;
  int planes, rows, columns, channels;

  __device__ __forceinline__ Tile(const Tiling& tiling, int height, int width) {
    int block = blockIdx.x;
    channel = tiling.channel_tiles.split(block) * tiling.channels;
    left = tiling.column_tiles.split(block) * tiling.columns;
    top = tiling.row_tiles.split(block) * tiling.rows;
    plane = block * tiling.planes;
    planes = min(tiling.planes, tiling.outer - plane);
    rows = min(tiling.rows, height - top);
    columns = min(tiling.columns, width - left);
    channels = min(tiling.channels, tiling.inner - channel);
  }
};

Tiling tiling_for(const Gpu& gpu, const Pool& pool, bool forward, int budget) {
  const auto evenly = [](int64_t size, int most) {
    return static_cast<int>(ceil_div(size, ceil_div(size, most)));
  };
  const int64_t height = forward ? pool.height.output : pool.height.input;
  const int64_t width = forward ? pool.width.output : pool.width.input;
  Tiling tiling{Strips<int>::narrowed(pool.height), Strips<int>::narrowed(pool.width),
                static_cast<int>(pool.outer), static_cast<int>(pool.inner)};
  tiling.channels = static_cast<int>(std::min<int64_t>(pool.inner, 16));
  tiling.columns = evenly(width, std::max(96 / tiling.channels, 20));
  const auto cells = [&](int rows) {
    tiling.halo = static_cast<int>(
        forward ? std::min<int64_t>(rows + pool.height.kernel - 1, pool.height.input)
                : std::min<int64_t>(tiling.columns + pool.width.kernel - 1, pool.width.output));
    return tiling.channels * (forward ? tiling.halo * tiling.columns
                                      : rows * (std::max(tiling.halo, tiling.columns) | 1));
  };
  int rows = static_cast<int>(std::min<int64_t>(height, 64));
  while (rows > 1 && cells(rows) > budget) --rows;
  tiling.rows = evenly(height, rows);
  const int64_t tiles = ceil_div(height, tiling.rows) * ceil_div(width, tiling.columns) *
                        ceil_div(pool.inner, tiling.channels);
  const int64_t spread = pool.outer * tiles / (4 * gpu.multiprocessors);
  tiling.planes = static_cast<int>(
      std::clamp<int64_t>(std::min<int64_t>(budget / cells(tiling.rows), spread), 1, pool.outer));
  tiling.channel_tiles = Divisor(ceil_div(pool.inner, tiling.channels));
  tiling.column_tiles = Divisor(ceil_div(width, tiling.columns));
  tiling.row_tiles = Divisor(ceil_div(height, tiling.rows));
  tiling.by_channels = Divisor(tiling.channels);
  tiling.by_columns = Divisor(tiling.columns);
  tiling.by_rows = Divisor(forward ? ceil_div(tiling.rows, kGroup) : tiling.rows);
  tiling.by_halo = Divisor(tiling.halo);
  tiling.by_groups = Divisor(ceil_div(tiling.columns, kGroup));
  tiling.blocks = ceil_div(pool.outer, tiling.planes) * tiles;
  return tiling;
}

struct __align__(8) Candidate {
  float value;
  int cell;

  __device__ __forceinline__ Candidate then(const Candidate& later) const {
    return replaces(later.value, value) ? later : *this;
  }
};

// The maxima of the windows that start at start, start + 1, ... on a line of cells 0 to `last`.
// Padding repeats the cell at the end, which any window that reaches the padding holds as well.
template <class Read>
__device__ __forceinline__ void reduce_group(int start, int kernel, int last, const Read& read,
                                             Candidate (&best)[kGroup]) {
  const auto clamped = [&](int i) { return max(min(start + i, last), 0); };
  Candidate before[kGroup - 1];
  Candidate after[kGroup - 1];
  TORCHOPS_UNROLL
  for (int i = 0; i < kGroup - 1; ++i) {
    before[i] = read(clamped(i));
    after[i] = read(clamped(kernel + i));
  }
  const int end = clamped(kernel - 1);
  Candidate shared = read(clamped(kGroup - 1));
#pragma unroll 4
  for (int i = clamped(kGroup - 1) + 1; i <= end; ++i) shared = shared.then(read(i));
  best[kGroup - 1] = shared;
  TORCHOPS_UNROLL
  for (int i = kGroup - 2; i >= 0; --i) best[i] = before[i].then(best[i + 1]);
  TORCHOPS_UNROLL
  for (int i = 1; i < kGroup; ++i) {
    if (i > 1) after[i - 1] = after[i - 2].then(after[i - 1]);
    best[i] = best[i].then(after[i - 1]);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    separable_forward_kernel(Tiling tiling, const T* __restrict__ input, T* __restrict__ output,
                             uint8_t* __restrict__ offsets) {
  const auto& height = tiling.height;
  const auto& width = tiling.width;
  const Tile tile(tiling, height.output, width.output);
  const int first_row = max(tile.top - height.padding, 0);
  const int last_row =
      min(tile.top + tile.rows - 1 - height.padding + height.kernel - 1, height.input - 1);
  const int pitch = tiling.columns * tiling.channels;
  Candidate* lines = shared_memory<Candidate>();  // [planes, halo, columns, channels]

  const int line_items = tile.planes * tiling.halo * tiling.by_groups.divisor * tiling.channels;
  for (int item = threadIdx.x; item < line_items; item += kThreads) {
    int plane = item;
    const int c = tiling.by_channels.split(plane);
    const int x = tiling.by_groups.split(plane) * kGroup;
    const int line = plane;
    const int y = first_row + tiling.by_halo.split(plane);
    if (c >= tile.channels || y > last_row || x >= tile.columns) continue;
    const T* row =
        shifted(input, ((tile.plane + plane) * height.input + y) * width.input * tiling.inner +
                           tile.channel + c);
    const int start = tile.left + x - width.padding;
    Candidate best[kGroup];
    reduce_group(
        start, width.kernel, width.input - 1,
        [&](int i) { return Candidate{widen(*shifted(row, i * tiling.inner)), i}; }, best);
    TORCHOPS_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      if (x + i < tile.columns) {
        lines[line * pitch + (x + i) * tiling.channels + c] = {
            best[i].value, y * width.kernel + best[i].cell - start - i};
      }
    }
  }
  __syncthreads();

  for (int item = threadIdx.x; item < tile.planes * tiling.by_rows.divisor * pitch;
       item += kThreads) {
    int plane = item;
    const int c = tiling.by_channels.split(plane);
    const int x = tiling.by_columns.split(plane);
    const int y = tiling.by_rows.split(plane) * kGroup;
    if (c >= tile.channels || y >= tile.rows || x >= tile.columns) continue;
    const Candidate* column = lines + plane * tiling.halo * pitch + x * tiling.channels + c;
    const int start = tile.top + y - height.padding;
    Candidate best[kGroup];
    reduce_group(
        start - first_row, height.kernel, last_row - first_row,
        [&](int i) { return column[i * pitch]; }, best);
    int at =
        (((tile.plane + plane) * height.output + tile.top + y) * width.output + tile.left + x) *
            tiling.inner +
        tile.channel + c;
    TORCHOPS_UNROLL
    for (int i = 0; i < kGroup; ++i, at += width.output * tiling.inner) {
      if (y + i >= tile.rows) break;
      output[at] = narrow<T>(best[i].value);
      if (offsets != nullptr) offsets[at] = best[i].cell - (start + i) * width.kernel;
    }
  }
}

// One thread walks each column of windows, and then one each row, adding where the offsets point:
// constant work per cell, in a fixed order. Windows of one column that chose the same row also
// chose the same cell of it.
template <class T>
__global__ void __launch_bounds__(kThreads)
    separable_scatter_kernel(Tiling tiling, Divisor by_kernel, int cells,
                             const T* __restrict__ values, const uint8_t* __restrict__ offsets,
                             T* __restrict__ result) {
  constexpr int kAhead = 10;
  const auto& height = tiling.height;
  const auto& width = tiling.width;
  const Tile tile(tiling, height.input, width.input);
  const int channels = tiling.channels;
  const int pitch = (max(tiling.halo, tiling.columns) | 1) * channels;
  float* by_window = shared_memory<float>();  // [planes, rows, columns of windows, channels]
  float* by_cell = by_window + cells;
  auto* taps = reinterpret_cast<uint8_t*>(by_cell + cells);
  for (int i = threadIdx.x; i < cells * 9 / kPackBytes; i += kThreads)
    shared_memory<uint4>()[i] = {};
  __syncthreads();

  const int first_x = max(tile.left + width.padding - width.kernel + 1, 0);
  const int end_x = min(tile.left + tile.columns + width.padding, width.output);
  const int first_y = max(tile.top + height.padding - height.kernel + 1, 0);
  const int end_y = min(tile.top + tile.rows + height.padding, height.output);
  for (int item = threadIdx.x; item < tile.planes * tiling.halo * channels; item += kThreads) {
    int plane = item;
    const int c = tiling.by_channels.split(plane);
    const int x = tiling.by_halo.split(plane);
    if (c >= tile.channels || first_x + x >= end_x) continue;
    const int column = plane * tiling.rows * pitch + x * channels + c;
    const int source =
        ((tile.plane + plane) * height.output * width.output + first_x + x) * tiling.inner +
        tile.channel + c;
    for (int y = first_y; y < end_y; y += kAhead) {
      T grads[kAhead];
      int chosen[kAhead];
      TORCHOPS_UNROLL
      for (int u = 0; u < kAhead; ++u) {
        const int at = source + min(y + u, end_y - 1) * (width.output * tiling.inner);
        grads[u] = values[at];
        chosen[u] = offsets[at];
      }
      TORCHOPS_UNROLL
      for (int u = 0; u < kAhead; ++u) {
        const int tap = by_kernel.split(chosen[u]);
        const int row = y + u - height.padding + chosen[u] - tile.top;
        if (y + u < end_y && unsigned(row) < unsigned(tile.rows)) {
          by_window[column + row * pitch] += widen(grads[u]);
          taps[column + row * pitch] = tap;
        }
      }
    }
  }
  __syncthreads();

  for (int item = threadIdx.x; item < tile.planes * tiling.rows * channels; item += kThreads) {
    int line = item;
    const int c = tiling.by_channels.split(line);
    const int row = line * pitch + c;
#pragma unroll 4
    for (int x = 0; x < end_x - first_x; ++x) {
      const float sum = by_window[row + x * channels];
      const int cell = first_x + x - width.padding + taps[row + x * channels] - tile.left;
      if (sum != 0 && unsigned(cell) < unsigned(tile.columns))
        by_cell[row + cell * channels] += sum;
    }
  }
  __syncthreads();

#pragma unroll 2
  for (int item = threadIdx.x; item < tile.planes * tiling.rows * tiling.columns * channels;
       item += kThreads) {
    int plane = item;
    const int c = tiling.by_channels.split(plane);
    const int x = tiling.by_columns.split(plane);
    const float sum = by_cell[plane * pitch + x * channels + c];
    const int y = tiling.by_rows.split(plane);
    if (c >= tile.channels || y >= tile.rows || x >= tile.columns) continue;
    result[(((tile.plane + plane) * height.input + tile.top + y) * width.input + tile.left + x) *
               tiling.inner +
           tile.channel + c] = narrow<T>(sum);
  }
}

}  // namespace

bool is_separable(const Pool& pool) {
  constexpr int kLongestSide = 16;
  const auto suits = [](const PoolAxis<int64_t>& axis) {
    return axis.stride == 1 && axis.dilation == 1 && axis.kernel >= kGroup &&
           axis.kernel <= kLongestSide;
  };
  return suits(pool.height) && suits(pool.width) && pool.depth.input == 1 &&
         pool.depth.kernel == 1 && pool.dtype != DType::float64 && is_small(pool);
}

void run_separable(const Gpu& gpu, const PoolForward& args) {
  const Tiling tiling = tiling_for(gpu, args, true, args.inner == 1 ? 3800 : 6600);
  const size_t shared =
      sizeof(Candidate) * tiling.planes * tiling.halo * tiling.columns * tiling.channels;
  with_narrow_storage(args.dtype, [&](auto type) {
    using T = decltype(type);
    launch(gpu, separable_forward_kernel<T>, {tiling.blocks, kThreads, shared}, tiling,
           static_cast<const T*>(args.input), static_cast<T*>(args.output),
           static_cast<uint8_t*>(args.offsets));
  });
}

void run_separable(const Gpu& gpu, const PoolScatter& args) {
  const Tiling tiling = tiling_for(gpu, args, false, args.inner == 1 ? 4700 : 6200);
  const int cells = round_up(
      tiling.planes * tiling.rows * (std::max(tiling.halo, tiling.columns) | 1) * tiling.channels,
      kPackBytes);
  with_narrow_storage(args.dtype, [&](auto type) {
    using T = decltype(type);
    launch(gpu, separable_scatter_kernel<T>, {tiling.blocks, kThreads, size_t{9} * cells}, tiling,
           Divisor(args.width.kernel), cells, static_cast<const T*>(args.values),
           static_cast<const uint8_t*>(args.offsets), static_cast<T*>(args.result));
  });
}

}  // namespace torchops
