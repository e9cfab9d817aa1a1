// The launch shape of the pooling kernels. A thread takes a strip of rows in one column, so that
// adjacent threads touch adjacent memory in either layout and for any width, and the work on
// indices is shared by the strip.
#pragma once

#include "core/span.cuh"
#include "pooling/pool.h"

namespace torchops {

constexpr int kStripThreads = 128;

// Large windows of stride 1, which separate into rows and columns.
bool is_separable(const Pool& pool);
void run_separable(const Gpu& gpu, const PoolForward& args);
void run_separable(const Gpu& gpu, const PoolScatter& args);

// Returns false, having done nothing, if the windows or the rows are too large for it.
bool try_bands(const Gpu& gpu, const PoolScatter& args);

// The height and width of common windows are compile-time constants, so that their loops unroll.
template <int KernelHeight, int StrideHeight, int KernelWidth, int StrideWidth>
struct FixedWindow {
  static constexpr int height = KernelHeight, down = StrideHeight, width = KernelWidth,
                       across = StrideWidth;

  static bool matches(const Pool& pool) {
    return pool.height.kernel == height && pool.height.stride == down &&
           pool.width.kernel == width && pool.width.stride == across && pool.height.dilation == 1 &&
           pool.width.dilation == 1;
  }
};

struct AnyWindow {};

template <class Index>
struct Strip {
  Index outer, z, strip, x, channel;
};

template <class Index>
struct Strips {
  PoolAxis<Index> depth, height, width;
  Index inner, count, input_plane, output_plane;
  DivisorOf<Index> packs, columns, strips, slices;

  // Threads cover `slice_count` × `strip_count` × `column_count` cells in each plane.
  Strips(const Pool& pool, int pack, int64_t slice_count, int64_t strip_count, int64_t column_count)
      : depth(narrowed(pool.depth)),
        height(narrowed(pool.height)),
        width(narrowed(pool.width)),
        inner(pool.inner),
        count(pool.outer * slice_count * strip_count * column_count * (pool.inner / pack)),
        input_plane(pool.input_plane()),
        output_plane(pool.output_plane()),
        packs(pool.inner / pack),
        columns(column_count),
        strips(strip_count),
        slices(slice_count) {}

  static PoolAxis<Index> narrowed(const PoolAxis<int64_t>& axis) {
    return {static_cast<Index>(axis.input),
            static_cast<Index>(axis.output),
            axis.kernel,
            axis.stride,
            axis.padding,
            axis.dilation};
  }

  Grid grid() const { return {ceil_div(int64_t{count}, kStripThreads), kStripThreads}; }

  template <int V>
  __device__ __forceinline__ bool locate(Strip<Index>& at) const {
    Index thread = Index(blockIdx.x) * kStripThreads + threadIdx.x;
    if (thread >= count) return false;
    at.channel = packs.split(thread) * V;
    at.x = columns.split(thread);
    at.strip = strips.split(thread);
    at.z = slices.split(thread);
    at.outer = thread;
    return true;
  }

  // Positions within a plane.
  __device__ __forceinline__ Index input_at(Index z, Index y, Index x, Index channel) const {
    return ((z * height.input + y) * width.input + x) * inner + channel;
  }
  __device__ __forceinline__ Index output_at(Index z, Index y, Index x, Index channel) const {
    return ((z * height.output + y) * width.output + x) * inner + channel;
  }
};

// Whether 32 bits hold every thread's number and every position in a tensor, padding included.
inline bool is_small(const Pool& pool) {
  constexpr double kLimit = 1 << 30;
  constexpr int kLongestStrip = 8;
  const auto reach = [](const PoolAxis<int64_t>& axis) {
    return static_cast<double>(axis.input + 2 * axis.padding + axis.extent());
  };
  const double row = reach(pool.width) * pool.inner;
  const double plane =
      reach(pool.depth) * (reach(pool.height) + 1.0 * kLongestStrip * pool.height.stride) * row;
  return plane < kLimit &&
         1.0 * pool.outer * std::max(pool.input_plane(), pool.output_plane()) < kLimit;
}

// Calls body(T{}, Int<V>{}, Window{}, Index{}, Offset{}) with the fastest instance that fits.
// `Forward` has fixed windows for all instances, and the scatter only for packs of the narrower
// types.
template <bool Forward, class Body>
void with_strip_instance(const Pool& pool, bool fixed_windows, const Body& body) {
  with_storage(pool.dtype, [&](auto type) {
    using T = decltype(type);
    if (!is_small(pool) || pool.cells() > kMostByteCells) {
      return with_offset_type(
          pool, [&](auto offset) { body(type, Int<1>{}, AnyWindow{}, int64_t{}, offset); });
    }
    const auto with_pack = [&](auto pack) {
      const auto tries = [&](auto... windows) {
        return ((windows.matches(pool) && (body(type, pack, windows, int{}, uint8_t{}), true)) ||
                ...);
      };
      if constexpr (Forward || (sizeof(T) <= 4 && decltype(pack)::value > 1)) {
        if (fixed_windows &&
            tries(FixedWindow<2, 2, 2, 2>{}, FixedWindow<3, 2, 3, 2>{}, FixedWindow<3, 1, 3, 1>{},
                  FixedWindow<1, 1, 2, 2>{}, FixedWindow<1, 1, 3, 2>{})) {
          return;
        }
      }
      body(type, pack, AnyWindow{}, int{}, uint8_t{});
    };
    // A few large windows need every thread that they can get, most of all to be searched.
    constexpr int64_t kFewWindows = Forward ? 1 << 17 : 1 << 15, kLargeWindow = 28;
    const bool few =
        pool.cells() >= kLargeWindow && pool.outer * pool.output_plane() <= kFewWindows;
    pool.inner % kPackSize<T> == 0 && !few ? with_pack(Int<kPackSize<T>>{}) : with_pack(Int<1>{});
  });
}

}  // namespace torchops
