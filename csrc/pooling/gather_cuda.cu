// Mv: each output reads the cells that its window selected. Positions are clamped to the
// plane, so wrong offsets can do no harm.
#include "pooling/strips.cuh"

namespace torchops {
namespace {

constexpr int kRows = 8;

struct Taps {
  Divisor across, down;
};

// Word is an unsigned integer of the values' size, or int64_t for the cells' indices.
template <class Word, class Index, class Offset, bool Deep>
__global__ void __launch_bounds__(kStripThreads)
    pool_gather_kernel(Strips<Index> grid, Taps taps, DivisorOf<Index> index_period,
                       const Offset* __restrict__ offsets, const Word* __restrict__ values,
                       int value_step, Word* __restrict__ result) {
  using Unsigned = std::make_unsigned_t<Index>;
  Strip<Index> at;
  if (!grid.template locate<1>(at)) return;
  const Index top = at.strip * kRows;
  const Index pitch = grid.width.output * grid.inner;
  const Index first = at.outer * grid.output_plane + grid.output_at(at.z, top, at.x, at.channel);
  int cells[kRows];
  TORCHOPS_UNROLL
  for (int r = 0; r < kRows; ++r)
    cells[r] = *shifted(offsets, first + min(Index(r), grid.height.output - 1 - top) * pitch);

  constexpr bool kIndices = std::is_signed_v<Word>;
  const Index unit = kIndices ? 1 : grid.inner;
  const Unsigned row = grid.width.input * unit;
  const Unsigned slice = row * grid.height.input;
  const Unsigned corner = grid.depth.start(at.z) * slice + grid.height.start(top) * row +
                          grid.width.start(at.x) * unit + (kIndices ? 0 : at.channel);
  if (!kIndices) values += int64_t{at.outer * grid.input_plane} * value_step;
  Word selected[kRows];
  TORCHOPS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    int rest = cells[r] & INT_MAX;
    Unsigned position = corner + r * (grid.height.stride * row) +
                        taps.across.split(rest) * (grid.width.dilation * unit);
    if constexpr (!Deep) {
      position += rest * (grid.height.dilation * row);
    } else {
      position += taps.down.split(rest) * (grid.height.dilation * row);
      position += rest * (grid.depth.dilation * slice);
    }
    if constexpr (kIndices) {
      Index plane = position;
      selected[r] = index_period.split(plane);
    } else {
      selected[r] = values[int64_t{value_step} *
                           static_cast<Index>(min(position, Unsigned(grid.input_plane - 1)))];
    }
  }
  TORCHOPS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    if (top + r < grid.height.output) *shifted(result, first + r * pitch) = selected[r];
  }
}

template <class T, class Index, class Offset>
__global__ void __launch_bounds__(kStripThreads)
    pool_gather_ties_kernel(Strips<Index> grid, PoolGather args) {
  Strip<Index> at;
  if (!grid.template locate<1>(at)) return;
  const int64_t plane = int64_t{at.outer} * grid.input_plane + at.channel;
  const int64_t window =
      int64_t{at.outer} * grid.output_plane + grid.output_at(at.z, at.strip, at.x, at.channel);
  const T* values = static_cast<const T*>(args.values) + plane;
  RealOf<T> sum = 0;
  for_each_tie(grid, static_cast<const T*>(args.input) + plane, at.z, at.strip, at.x,
               widen(static_cast<const T*>(args.output)[window]),
               static_cast<const Offset*>(args.offsets)[window],
               [&](Index cell) { sum += widen(values[cell]); });
  static_cast<T*>(args.result)[window] = narrow<T>(sum);
}

template <class Index, class Offset>
void launch_gather(const Gpu& gpu, const PoolGather& args) {
  if (args.input != nullptr) {
    const Strips<Index> grid(args, 1, args.depth.output, args.height.output, args.width.output);
    return with_storage(args.dtype, [&](auto type) {
      launch(gpu, pool_gather_ties_kernel<decltype(type), Index, Offset>, grid.grid(), grid, args);
    });
  }
  const Strips<Index> grid(args, 1, args.depth.output, ceil_div(args.height.output, kRows),
                           args.width.output);
  const auto gather = [&](auto word) {
    using Word = decltype(word);
    const auto kernel = args.depth.kernel > 1 ? pool_gather_kernel<Word, Index, Offset, true>
                                              : pool_gather_kernel<Word, Index, Offset, false>;
    launch(gpu, kernel, grid.grid(), grid,
           Taps{Divisor(args.width.kernel), Divisor(args.height.kernel)},
           DivisorOf<Index>(args.index_period), static_cast<const Offset*>(args.offsets),
           static_cast<const Word*>(args.values), args.value_step, static_cast<Word*>(args.result));
  };
  args.values == nullptr ? gather(int64_t{}) : with_word(size_of(args.dtype), gather);
}

}  // namespace

void run(const Gpu& gpu, const PoolGather& args) {
  with_offset_type(args, [&](auto offset) {
    is_small(args) ? launch_gather<int, decltype(offset)>(gpu, args)
                   : launch_gather<int64_t, decltype(offset)>(gpu, args);
  });
}

}  // namespace torchops
