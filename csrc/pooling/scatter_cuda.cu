// Mᵀg without atomics: each input cell looks at the windows that cover it, in a fixed order.
// Offsets are only compared, so wrong ones cannot lead outside a tensor.
#include "pooling/strips.cuh"

namespace torchops {
namespace {

template <class T, class Offset>
struct Operands {
  const T* values;
  const Offset* offsets;
  const T* input;
  const T* output;
  T* result;
};

template <int V, class Window>
constexpr int strip_rows() {
  return V == 1 ? 8 : std::is_same_v<Window, AnyWindow> ? 2 : 4;
}

// The windows along one axis that reach cells [first, last] are [begin, end).
template <class Index>
struct Covering {
  Index begin, end;

  __device__ __forceinline__ Covering(const PoolAxis<Index>& axis,
                                      const DivisorOf<Index>& by_stride, Index first, Index last)
      : begin(
            by_stride.quotient(max(first + axis.padding - axis.extent() + axis.stride, Index{0}))),
        end(min(by_stride.quotient(last + axis.padding) + 1, axis.output)) {}
};

// The tap of a window that lies on a cell, or -1.
template <class Index>
__device__ __forceinline__ int tap_on(const PoolAxis<Index>& axis, Index window, Index cell) {
  const Index distance = cell - axis.start(window);
  if (distance < 0 || distance >= axis.extent()) return -1;
  const int along = static_cast<int>(distance);
  return axis.dilation == 1 ? along : along % axis.dilation == 0 ? along / axis.dilation : -1;
}

template <class Index>
struct Strides {
  DivisorOf<Index> depth, height, width;
};

// Strips start on the padded rows, so that each row's place in its windows is a constant.
template <class Window, class T, int V, int Rows>
__device__ __forceinline__ void add_slice(const Strips<int>& grid, const Strip<int>& at,
                                          const T* values, const uint8_t* offsets, int slice,
                                          int first_cell, float (&sums)[Rows][V]) {
  constexpr int kAbove = (Window::height - 1) / Window::down;
  constexpr int kWindows = Rows / Window::down + kAbove;
  constexpr int kColumns = ceil_div(Window::width, Window::across);
  const unsigned padded = at.x + grid.width.padding;
  const int top = at.strip * (Rows / Window::down) - kAbove;
  const int pitch = grid.width.output * grid.inner;
  Pack<T, V> grads[kColumns][kWindows];
  Pack<uint8_t, V> cells[kColumns][kWindows];
  // Loads are unconditional, at the nearest window, so that they all start at once.
  TORCHOPS_UNROLL
  for (int j = 0; j < kColumns; ++j) {
    const int x = padded / Window::across - j;
    const bool reaches = padded % Window::across + j * Window::across < Window::width;
    const int column =
        slice + max(min(reaches ? x : x + j, grid.width.output - 1), 0) * grid.inner + at.channel;
    TORCHOPS_UNROLL
    for (int i = 0; i < kWindows; ++i) {
      const int window = column + max(min(top + i, grid.height.output - 1), 0) * pitch;
      const bool covers = reaches && unsigned(x) < unsigned(grid.width.output) &&
                          unsigned(top + i) < unsigned(grid.height.output);
      auto words = load_pack<4>(reinterpret_cast<const uint32_t*>(shifted(values, window)));
      cells[j][i] = load_pack<V>(shifted(offsets, window));
      TORCHOPS_UNROLL
      for (uint32_t& word : words.at) word &= covers ? ~0U : 0U;
      grads[j][i] = bit_cast<Pack<T, V>>(words);
    }
  }
  TORCHOPS_UNROLL
  for (int j = 0; j < kColumns; ++j) {
    const int first = first_cell + padded % Window::across + j * Window::across;
    TORCHOPS_UNROLL
    for (int i = 0; i < kWindows; ++i) {
      TORCHOPS_UNROLL
      for (int tap = 0; tap < Window::height; ++tap) {
        const int row = (i - kAbove) * Window::down + tap;
        if (row < 0 || row >= Rows) continue;
        const uint32_t wanted = first + tap * Window::width;
        TORCHOPS_UNROLL
        for (int v = 0; v < V; ++v) {
          // One logical instruction tests a byte where it lies.
          const uint32_t word = bit_cast<Pack<uint32_t, V / 4>>(cells[j][i]).at[v / 4];
          const bool selected = ((word ^ wanted * 0x01010101U) & 0xffU << 8 * (v % 4)) == 0;
          if (selected) sums[row][v] += widen(grads[j][i], v);
        }
      }
    }
  }
}

// With `Adjacent` rows, a chosen cell tells by itself whether its row is in the window.
template <bool AllTies, bool Adjacent, class Index, class T, class Offset, int V, int Rows>
__device__ __forceinline__ void add_any_slice(const Strips<Index>& grid, const Strides<Index>& by,
                                              const Strip<Index>& at,
                                              const Operands<T, Offset>& data, Index slice,
                                              int first_cell, const RealOf<T> (&own)[Rows][V],
                                              RealOf<T> (&sums)[Rows][V]) {
  using R = RealOf<T>;
  const Index top = at.strip * Rows;
  const unsigned area = grid.height.kernel * grid.width.kernel;
  const Covering<Index> down(grid.height, by.height, top, top + Rows - 1);
  const Covering<Index> across(grid.width, by.width, at.x, at.x);
#pragma unroll 1
  for (Index y = down.begin; y < down.end; ++y) {
    int rows[Rows];
    TORCHOPS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      rows[r] = grid.width.kernel * (Adjacent ? static_cast<int>(top - grid.height.start(y)) + r
                                              : tap_on(grid.height, y, top + r));
    }
#pragma unroll 1
    for (Index x = across.begin; x < across.end; ++x) {
      const int tap = tap_on(grid.width, x, at.x);
      if (tap < 0) continue;
      const Index window = slice + grid.output_at(0, y, x, at.channel);
      R grads[V];
      R maxima[V];
      Reader<R, T>(data.values, nullptr).load(window, grads);
      if (AllTies) Reader<R, T>(data.output, nullptr).load(window, maxima);
      const Pack<Offset, V> cells = load_pack<V>(data.offsets + window);
      TORCHOPS_UNROLL
      for (int i = 0; i < Rows * V; ++i) {
        const int r = i / V;
        const int v = i % V;
        const int row = static_cast<int>(static_cast<unsigned>(cells.at[v]) - first_cell - tap);
        const bool selected = row == rows[r] || (AllTies && own[r][v] == maxima[v]);
        const bool inside = Adjacent ? static_cast<unsigned>(row) < area : rows[r] >= 0;
        if (inside && selected) sums[r][v] += grads[v];
      }
    }
  }
}

template <class T, int V, class Window, class Index, class Offset, bool AllTies>
__global__ void __launch_bounds__(kStripThreads)
    pool_scatter_kernel(Strips<Index> grid, Strides<Index> by, Operands<T, Offset> data) {
  constexpr int kRows = strip_rows<V, Window>();
  constexpr bool kFixed = !std::is_same_v<Window, AnyWindow>;
  using R = RealOf<T>;
  Strip<Index> at;
  if (!grid.template locate<V>(at)) return;
  const Index top = at.strip * kRows - (kFixed ? grid.height.padding : 0);
  const Index first = at.outer * grid.input_plane + grid.input_at(at.z, top, at.x, at.channel);
  const Index pitch = grid.width.input * grid.inner;
  R own[kRows][V] = {};
  TORCHOPS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    if (AllTies && grid.height.holds(top + r))
      Reader<R, T>(data.input, nullptr).load(first + r * pitch, own[r]);
  }
  R sums[kRows][V] = {};
  const auto add = [&](Index z, int tap) {
    const Index slice = at.outer * grid.output_plane + grid.output_at(z, 0, 0, 0);
    const int first_cell = tap * grid.height.kernel * grid.width.kernel;
    if constexpr (kFixed) {
      add_slice<Window>(grid, at, data.values, data.offsets, slice, first_cell, sums);
    } else if (!AllTies && grid.height.dilation == 1) {
      add_any_slice<false, true>(grid, by, at, data, slice, first_cell, own, sums);
    } else {
      add_any_slice<AllTies, false>(grid, by, at, data, slice, first_cell, own, sums);
    }
  };
  if (kFixed && grid.depth.kernel == 1 && grid.depth.stride == 1) {
    add(at.z, 0);
  } else {
    const Covering<Index> slices(grid.depth, by.depth, at.z, at.z);
#pragma unroll 1
    for (Index z = slices.begin; z < slices.end; ++z) {
      const int tap = tap_on(grid.depth, z, at.z);
      if (tap >= 0) add(z, tap);
    }
  }
  TORCHOPS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    if (grid.height.holds(top + r)) store(shifted(data.result, first + r * pitch), sums[r]);
  }
}

}  // namespace

void run(const Gpu& gpu, const PoolScatter& args) {
  const bool all_ties = args.input != nullptr;
  if (!all_ties && is_separable(args)) return run_separable(gpu, args);
  const bool packed = args.inner * size_of(args.dtype) % kPackBytes == 0;
  if (!packed && try_bands(gpu, args)) return;
  with_strip_instance<false>(
      args, !all_ties, [&](auto type, auto pack, auto window, auto index, auto offset) {
        using T = decltype(type);
        using Window = decltype(window);
        using Index = decltype(index);
        using Offset = decltype(offset);
        constexpr bool kFixed = !std::is_same_v<Window, AnyWindow>;
        const int64_t rows = args.height.input + (kFixed ? args.height.padding : 0);
        const Strips<Index> grid(args, pack, args.depth.input,
                                 ceil_div(rows, strip_rows<pack, Window>()), args.width.input);
        using By = DivisorOf<Index>;
        const Strides<Index> by{By(args.depth.stride), By(args.height.stride),
                                By(args.width.stride)};
        const Operands<T, Offset> data{
            static_cast<const T*>(args.values), static_cast<const Offset*>(args.offsets),
            static_cast<const T*>(args.input), static_cast<const T*>(args.output),
            static_cast<T*>(args.result)};
        const auto kernel = all_ties ? pool_scatter_kernel<T, pack, Window, Index, Offset, !kFixed>
                                     : pool_scatter_kernel<T, pack, Window, Index, Offset, false>;
        launch(gpu, kernel, grid.grid(), grid, by, data);
      });
}

}  // namespace torchops
