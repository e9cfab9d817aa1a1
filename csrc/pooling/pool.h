// The kernels of max pooling. Every dimension count and layout is one shape,
// [outer, depth, height, width, inner], where `inner` is the channels if they come last, else 1.
//
// The forward pass leaves each window's choice as an offset: the number of its cell, row by row.
// Scatter (Mᵀg) and gather (Mv) then serve the derivatives of every order.
#pragma once

#include "core/access.h"
#include "core/device.h"

namespace torchops {

constexpr int kMostByteCells = 256;  // larger windows have 4-byte offsets

template <class Index>
struct PoolAxis {
  Index input = 1, output = 1;
  int kernel = 1, stride = 1, padding = 0, dilation = 1;

  TORCHOPS_INLINE int extent() const { return (kernel - 1) * dilation + 1; }
  TORCHOPS_INLINE Index start(Index window) const { return window * stride - padding; }
  TORCHOPS_INLINE bool holds(Index cell) const {
    using Unsigned = std::make_unsigned_t<Index>;
    return static_cast<Unsigned>(cell) < static_cast<Unsigned>(input);
  }

  // The taps of a window that lie inside the input are [first_tap, end_tap).
  TORCHOPS_INLINE int first_tap(Index window) const {
    const int before = static_cast<int>(greater<Index>(-start(window), 0));
    return dilation == 1 ? before : ceil_div(before, dilation);
  }
  TORCHOPS_INLINE int end_tap(Index window) const {
    const int inside = static_cast<int>(lesser<Index>(input - start(window), extent()));
    return dilation == 1 ? inside : ceil_div(inside, dilation);
  }
};

// Dense, 16-byte aligned and not empty.
struct Pool {
  DType dtype;
  int64_t outer, inner;
  PoolAxis<int64_t> depth, height, width;

  TORCHOPS_INLINE int cells() const { return depth.kernel * height.kernel * width.kernel; }
  TORCHOPS_INLINE int64_t input_plane() const {
    return depth.input * height.input * width.input * inner;
  }
  TORCHOPS_INLINE int64_t output_plane() const {
    return depth.output * height.output * width.output * inner;
  }
};

struct PoolForward : Pool {
  const void* input;
  void* output;
  void* offsets;  // may be null
};

// The matrix M. With an input and an output, it also selects the cells that equal the maximum.
struct PoolSelection : Pool {
  const void* offsets;
  const void* input;
  const void* output;
};

struct PoolScatter : PoolSelection {
  const void* values;  // like the output
  void* result;        // like the input
};

struct PoolGather : PoolSelection {
  const void* values;    // like the input; if null, the result is the int64 index of each cell
  void* result;          // like the output
  int64_t index_period;  // the cells of one of the user's planes, which may be rows here
  int value_step = 1;    // between the values; only ties="first" takes another
};

template <class Body>
void with_offset_type(const Pool& pool, const Body& body) {
  return pool.cells() <= kMostByteCells ? body(uint8_t{}) : body(int32_t{});
}

// The offset of a window's first cell that lies inside, which a window of −inf keeps.
template <class Shape, class Index>
TORCHOPS_INLINE int first_offset(const Shape& pool, Index z, Index y, Index x) {
  return (pool.depth.first_tap(z) * pool.height.kernel + pool.height.first_tap(y)) *
             pool.width.kernel +
         pool.width.first_tap(x);
}

// Calls visit(position in the input plane, offset) for each of a window's cells that lies inside.
template <class Shape, class Index, class Visit>
TORCHOPS_INLINE void for_each_tap(const Shape& pool, Index z, Index y, Index x,
                                  const Visit& visit) {
  const auto& depth = pool.depth;
  const auto& height = pool.height;
  const auto& width = pool.width;
  const int first[] = {depth.first_tap(z), height.first_tap(y), width.first_tap(x)};
  const int end[] = {depth.end_tap(z), height.end_tap(y), width.end_tap(x)};
  for (int i = first[0]; i < end[0]; ++i) {
    for (int j = first[1]; j < end[1]; ++j) {
      const Index row = (depth.start(z) + i * depth.dilation) * height.input + height.start(y) +
                        j * height.dilation;
      Index at = (row * width.input + width.start(x) + first[2] * width.dilation) * pool.inner;
      const int before = (i * height.kernel + j) * width.kernel;
      TORCHOPS_ROLLED
      for (int k = first[2]; k < end[2]; ++k, at += width.dilation * pool.inner)
        visit(at, before + k);
    }
  }
}

// Calls visit(position in the input plane) for each cell that ties="all" selects for one output.
// `input` is that plane, from the output's channel on.
template <class Shape, class T, class Index, class Visit>
TORCHOPS_INLINE void for_each_tie(const Shape& pool, const T* input, Index z, Index y, Index x,
                                  RealOf<T> maximum, int offset, const Visit& visit) {
  for_each_tap(pool, z, y, x, [&](Index at, int tap) {
    if (widen(input[at]) == maximum || tap == offset) visit(at);
  });
}

// PyTorch's rule, for a cell that comes after the best so far: the first maximum, or the last NaN.
template <class R>
TORCHOPS_INLINE bool replaces(R later, R best) {
  return (later > best) | (later != later);  // NOLINT(misc-redundant-expression)
}

void run(Cpu, const PoolForward& args);
void run(Cpu, const PoolScatter& args);
void run(Cpu, const PoolGather& args);
void run(const Gpu& gpu, const PoolForward& args);
void run(const Gpu& gpu, const PoolScatter& args);
void run(const Gpu& gpu, const PoolGather& args);

}  // namespace torchops
