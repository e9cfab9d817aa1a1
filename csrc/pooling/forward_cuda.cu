#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/math.h"
#include "pooling/strips.cuh"

namespace torchops {
namespace {

// The running maxima of V channels, and the cells that they came from.
template <class T, int V, bool Paired = sizeof(T) == 2 && V % 2 == 0>
struct Maxima {
  RealOf<T> values[V];
  int cells[V];

  __device__ __forceinline__ void load(const T* data, bool inside, int cell) {
    Pack<T, V> pack;
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) pack.at[v] = lowest();
    if (inside) pack = load_pack<V>(data);
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) {
      values[v] = widen(pack, v);
      cells[v] = cell;
    }
  }

  static __device__ __forceinline__ T lowest() {
    if constexpr (sizeof(T) == 2) {
      return {std::is_same_v<T, Half> ? uint16_t{0xfc00} : uint16_t{0xff80}};
    } else {
      return -infinity<T>();
    }
  }

  __device__ __forceinline__ Maxima plus(int by) const {
    Maxima result = *this;
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) result.cells[v] += by;
    return result;
  }

  __device__ __forceinline__ void take(const Maxima& later) {
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) {
      if (replaces(later.values[v], values[v])) {
        values[v] = later.values[v];
        cells[v] = later.cells[v];
      }
    }
  }

  template <class Offset, class Index>
  __device__ __forceinline__ void write(T* output, Offset* offsets, Index at) const {
    store(shifted(output, at), values);
    if (offsets == nullptr) return;
    Pack<Offset, V> pack;
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) pack.at[v] = cells[v];
    store_pack(shifted(offsets, at), pack);
  }
};

// The same with two 16-bit channels to a register, which halves the comparisons.
template <class T, int V>
struct Maxima<T, V, true> {
  using Pair = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;
  static constexpr int kWords = V / 2;
  static constexpr uint32_t kBoth = 0x10001;
  Pack<uint32_t, kWords> values;
  uint32_t cells[kWords];

  __device__ __forceinline__ void load(const T* data, bool inside, int cell) {
    TORCHOPS_UNROLL
    for (int w = 0; w < kWords; ++w) {
      values.at[w] = Maxima<T, 1>::lowest().bits * kBoth;
      cells[w] = cell * kBoth;
    }
    if (inside) values = load_pack<kWords>(reinterpret_cast<const uint32_t*>(data));
  }

  __device__ __forceinline__ Maxima plus(int by) const {
    Maxima result = *this;
    TORCHOPS_UNROLL
    for (int w = 0; w < kWords; ++w) result.cells[w] += by * kBoth;
    return result;
  }

  __device__ __forceinline__ void take(const Maxima& later) {
    TORCHOPS_UNROLL
    for (int w = 0; w < kWords; ++w) {
      const auto pair = bit_cast<Pair>(later.values.at[w]);
      const uint32_t taken =
          __hgt2_mask(pair, bit_cast<Pair>(values.at[w])) | __hneu2_mask(pair, pair);
      values.at[w] = (later.values.at[w] & taken) | (values.at[w] & ~taken);
      cells[w] = (later.cells[w] & taken) | (cells[w] & ~taken);
    }
  }

  __device__ __forceinline__ void write(T* output, uint8_t* offsets, int at) const {
    store_pack(reinterpret_cast<uint32_t*>(shifted(output, at)), values);
    if (offsets == nullptr) return;
    Pack<uint32_t, kWords / 2> bytes;
    TORCHOPS_UNROLL
    for (int w = 0; w < kWords / 2; ++w)
      bytes.at[w] = __byte_perm(cells[2 * w], cells[2 * w + 1], 0x6420);
    store_pack(reinterpret_cast<uint32_t*>(shifted(offsets, at)), bytes);
  }
};

template <int V, class Window>
constexpr int strip_rows() {
  if constexpr (std::is_same_v<Window, AnyWindow>) {
    return V == 1 ? 4 : 2;
  } else {
    return (V == 1 ? 4 : 2) * (Window::height == 1 ? 2 : 1);
  }
}

// One slice of a fixed window, whose strip shares the maxima of its rows. Padding repeats the cell
// at the edge, which any window that reaches the padding holds as well.
template <class Window, class T, int V, int Rows>
__device__ __forceinline__ void reduce_slice(const Strips<int>& grid, const Strip<int>& at,
                                             const T* slice, int first_cell,
                                             Maxima<T, V> (&best)[Rows]) {
  constexpr int kSpan = (Rows - 1) * Window::down + Window::height;
  const int left = at.x * Window::across - grid.width.padding;
  const int top = at.strip * Rows * Window::down - grid.height.padding;
  const T* columns[Window::width];
  int taps[Window::width];
  TORCHOPS_UNROLL
  for (int k = 0; k < Window::width; ++k) {
    const int x = max(min(left + k, grid.width.input - 1), 0);
    columns[k] = shifted(slice, x * grid.inner + at.channel);
    taps[k] = x - left;
  }
  Maxima<T, V> rows[kSpan];
  TORCHOPS_UNROLL
  for (int i = 0; i < kSpan; ++i) {
    const int y = max(min(top + i, grid.height.input - 1), 0);
    TORCHOPS_UNROLL
    for (int k = 0; k < Window::width; ++k) {
      Maxima<T, V> cell;
      cell.load(shifted(columns[k], y * (grid.width.input * grid.inner)), true, taps[k]);
      k == 0 ? void(rows[i] = cell) : rows[i].take(cell);
    }
    rows[i] = rows[i].plus((y - top) * Window::width);
  }
  TORCHOPS_UNROLL
  for (int r = 0; r < Rows; ++r) {
    best[r] = rows[r * Window::down];
    TORCHOPS_UNROLL
    for (int j = 1; j < Window::height; ++j) best[r].take(rows[r * Window::down + j]);
    best[r] = best[r].plus(first_cell - r * Window::down * Window::width);
  }
}

// Padding reads as −inf, which replaces nothing, so a window of −inf keeps its first cell.
template <class Index, class T, int V, int Rows>
__device__ __forceinline__ void reduce_any_slice(const Strips<Index>& grid, const Strip<Index>& at,
                                                 const T* slice, int first_cell,
                                                 Maxima<T, V> (&best)[Rows]) {
  const auto& height = grid.height;
  const auto& width = grid.width;
  const int first_tap = width.first_tap(at.x);
  const int end_tap = width.end_tap(at.x);
  TORCHOPS_UNROLL
  for (int r = 0; r < Rows; ++r) {
    best[r].load(nullptr, false,
                 first_cell + height.first_tap(at.strip * Rows + r) * width.kernel + first_tap);
  }
#pragma unroll 1
  for (int j = 0; j < height.kernel; ++j) {
    const Index top = height.start(at.strip * Rows) + j * height.dilation;
    const T* column = shifted(
        slice, grid.input_at(0, top, width.start(at.x) + first_tap * width.dilation, at.channel));
#pragma unroll 2
    for (int k = first_tap; k < end_tap;
         ++k, column = shifted(column, width.dilation * grid.inner)) {
      TORCHOPS_UNROLL
      for (int r = 0; r < Rows; ++r) {
        Maxima<T, V> cell;
        cell.load(shifted(column, Index(r) * height.stride * width.input * grid.inner),
                  height.holds(top + Index(r) * height.stride), first_cell + j * width.kernel + k);
        best[r].take(cell);
      }
    }
  }
}

// Strips of any window share only the work on indices. That is little beside a large planar window
// or a deep one over whole packs, and not worth rows past the output's end, nor a warp whose
// threads each read rows of their own.
template <class T, int V>
bool suits_strips(const Pool& pool, int rows) {
  if (pool.depth.kernel > 1 && pool.inner % kPackSize<T> == 0) return false;
  if (V > 1) return true;
  constexpr int64_t kFewestColumns = 5, kLargeWindow = 16;
  return (pool.cells() < kLargeWindow || pool.inner > 1) &&
         3 * round_up(pool.height.output, rows) <= 4 * pool.height.output &&
         pool.width.output * pool.inner >= kFewestColumns;
}

template <class T, int V, int Rows, class Window, class Index, class Offset>
__global__ void __launch_bounds__(kStripThreads)
    pool_forward_kernel(Strips<Index> grid, Lookahead ahead, const T* __restrict__ input,
                        T* __restrict__ output, Offset* __restrict__ offsets) {
  ahead.fetch();
  Strip<Index> at;
  if (!grid.template locate<V>(at)) return;
  const auto reduce = [&](int tap, Maxima<T, V>(&result)[Rows]) {
    const T* slice = shifted(
        input, at.outer * grid.input_plane +
                   grid.input_at(grid.depth.start(at.z) + tap * grid.depth.dilation, 0, 0, 0));
    const int first_cell = tap * grid.height.kernel * grid.width.kernel;
    if constexpr (std::is_same_v<Window, AnyWindow>) {
      reduce_any_slice(grid, at, slice, first_cell, result);
    } else {
      reduce_slice<Window>(grid, at, slice, first_cell, result);
    }
  };
  Maxima<T, V> best[Rows];
  if constexpr (Rows == 1) {
    const T* plane = shifted(input, at.outer * grid.input_plane + at.channel);
    best[0].load(nullptr, false, first_offset(grid, at.z, at.strip, at.x));
    for_each_tap(grid, at.z, at.strip, at.x, [&](Index position, int tap) {
      Maxima<T, V> cell;
      cell.load(shifted(plane, position), true, tap);
      best[0].take(cell);
    });
  } else if (grid.depth.kernel == 1) {
    reduce(0, best);
  } else {
    const int first = grid.depth.first_tap(at.z);
    const int end = grid.depth.end_tap(at.z);
    reduce(first, best);
#pragma unroll 1
    for (int tap = first + 1; tap < end; ++tap) {
      Maxima<T, V> later[Rows];
      reduce(tap, later);
      TORCHOPS_UNROLL
      for (int r = 0; r < Rows; ++r) best[r].take(later[r]);
    }
  }
  const Index first =
      at.outer * grid.output_plane + grid.output_at(at.z, at.strip * Rows, at.x, at.channel);
  TORCHOPS_UNROLL
  for (int r = 0; r < Rows; ++r) {
    if (at.strip * Rows + r < grid.height.output)
      best[r].write(output, offsets, first + Index(r) * grid.width.output * grid.inner);
  }
}

template <class T, int V, int Rows, class Window, class Index, class Offset>
void launch_strips(const Gpu& gpu, const PoolForward& args) {
  const Strips<Index> grid(args, V, args.depth.output, ceil_div(args.height.output, Rows),
                           args.width.output);
  // Threads that read little memory for their work gain from a prefetch; the others lose.
  const bool starved =
      V == 1 && (!std::is_same_v<Window, AnyWindow> || args.depth.kernel == 1) &&
      (sizeof(T) == 2 || args.depth.kernel > args.depth.stride || args.width.stride == 1);
  const Lookahead ahead =
      starved ? Lookahead(gpu, args.input, args.outer * args.input_plane() * sizeof(T),
                          grid.grid().blocks)
              : Lookahead();
  launch(gpu, pool_forward_kernel<T, V, Rows, Window, Index, Offset>, grid.grid(), grid, ahead,
         static_cast<const T*>(args.input), static_cast<T*>(args.output),
         static_cast<Offset*>(args.offsets));
}

}  // namespace

void run(const Gpu& gpu, const PoolForward& args) {
  if (is_separable(args)) return run_separable(gpu, args);
  with_strip_instance<true>(
      args, true, [&](auto type, auto pack, auto window, auto index, auto offset) {
        using T = decltype(type);
        using Window = decltype(window);
        using Index = decltype(index);
        using Offset = decltype(offset);
        constexpr int kRows = strip_rows<pack, Window>();
        if constexpr (std::is_same_v<Window, AnyWindow> && sizeof(Index) == 4) {
          if (!suits_strips<T, pack>(args, kRows))
            return launch_strips<T, pack, 1, Window, Index, Offset>(gpu, args);
        }
        launch_strips<T, pack, kRows, Window, Index, Offset>(gpu, args);
      });
}

}  // namespace torchops
