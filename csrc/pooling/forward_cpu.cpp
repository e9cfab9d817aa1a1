// Max pooling on the CPU, as a pass along the rows and a pass down the columns of a tile. The tile
// is first copied with its padding, so that the passes run over whole vectors and test nothing.
#include <array>

#include "core/cpu.h"
#include "core/math.h"
#include "pooling/lines_cpu.h"
#include "pooling/pixels_cpu.h"
#include "pooling/planes_cpu.h"

namespace torchops {
namespace {

constexpr int kLanes = 16;

template <class R>
using Cell = typename Simd<R, 16>::Lane;

template <class R>
struct Maxima {
  R* values;
  Cell<R>* cells;

  Maxima operator+(int64_t i) const { return {values + i, cells + i}; }
};

// Folds `taps` runs of `count` cells into `best`, where read(tap)(i, value, cell) gives one cell.
// Loops take whole vectors, and three taps at a time; the last tap may come twice, to no effect.
// A cell of -1 has seen only −inf.
template <class R, class Read>
TORCHOPS_INLINE void fold(int taps, bool resume, int64_t count, Maxima<R> best, const Read& read) {
  const auto pass = [&](int first, auto resumed) {
    const auto readers = std::array{read(first), read(std::min(first + 1, taps - 1)),
                                    read(std::min(first + 2, taps - 1))};
    for (int64_t start = 0; start < count; start += kLanes) {
      TORCHOPS_SIMD
      for (int lane = 0; lane < kLanes; ++lane) {
        const int64_t i = start + lane;
        R value = resumed ? best.values[i] : -infinity<R>();
        Cell<R> cell = resumed ? best.cells[i] : -1;
        TORCHOPS_UNROLL
        for (int n = 0; n < 3; ++n) {
          R later;
          Cell<R> from;
          readers[n](i, later, from);
          const bool taken = replaces(later, value);
          value = taken ? later : value;
          cell = taken ? from : cell;
        }
        best.values[i] = value;
        best.cells[i] = cell;
      }
    }
  };
  if (!resume) pass(0, std::false_type{});
  for (int first = resume ? 0 : 3; first < taps; first += 3) pass(first, std::true_type{});
}

struct TileShape {
  int64_t rows, columns;  // of outputs

  explicit TileShape(const Pool& pool) {
    constexpr int64_t kTileCells = 8192;
    const int64_t across = pool.width.stride * pool.inner;
    const int64_t least_rows = std::min<int64_t>(
        2 * ceil_div(pool.height.extent(), pool.height.stride), pool.height.output);
    const int64_t least_columns = ceil_div(pool.width.extent(), pool.width.stride) * 4;
    columns =
        std::min(std::max(kTileCells / (across * least_rows * pool.height.stride), least_columns),
                 pool.width.output);
    rows = std::clamp(kTileCells / (across * columns * pool.height.stride), least_rows,
                      pool.height.output);
  }
};

template <class R, class Offset>
class TileReducer {
 public:
  TileReducer(const PoolForward& args, const TileShape& shape)
      : args_(args),
        // Rows of pixels that fill no vector lie end to end, and are reduced as one.
        joined_(args.inner < kLanes),
        padded_columns_(round_up((shape.columns - 1) * args.width.stride + args.width.extent(),
                                 args.width.stride)),
        pitch_((joined_ ? padded_columns_ / args.width.stride : shape.columns) * args.inner),
        best_pitch_(round_up(shape.columns * args.inner, kLanes)) {
    const int64_t lines = (shape.rows - 1) * args.height.stride + args.height.extent();
    const int64_t kept = std::min(lines, args.height.input);
    padded_.resize(kept * padded_columns_ * args.inner + int64_t{kLanes} * args.width.stride +
                   args.width.extent() * args.inner);
    const int64_t stride = args.width.stride;
    if (joined_ && stride > 1)
      phases_.resize(padded_.size() + stride * (args.width.extent() * args.inner + 1));
    for (int64_t tap = 0; tap < args.width.kernel; ++tap) {
      const int64_t along = tap * args.width.dilation;
      taps_.push_back(phases_.empty()
                          ? along * args.inner
                          : along % stride * phase_size() + along / stride * args.inner);
    }
    values_.resize(kept * pitch_ + kLanes + shape.rows * best_pitch_);
    cells_.resize(values_.size());
    lines_ = {values_.data(), cells_.data()};
    best_ = lines_ + (kept * pitch_ + kLanes);
  }

  TORCHOPS_INLINE void run(int64_t outer, int64_t z, int64_t top, int64_t left, int64_t rows,
                           int64_t columns) {
    const auto& depth = args_.depth;
    const auto& height = args_.height;
    const int64_t first_line = std::max<int64_t>(height.start(top), 0);
    const int64_t lines =
        std::min(height.start(top + rows - 1) + height.extent(), height.input) - first_line;
    const bool one_line = depth.kernel * height.kernel == 1;
    for (int tap = depth.first_tap(z); tap < depth.end_tap(z); ++tap) {
      const int64_t slice = outer * depth.input + depth.start(z) + int64_t{tap} * depth.dilation;
      load(slice * height.input + first_line, lines, left);
      reduce_rows(lines, columns);
      for (int64_t row = 0; row < rows && !one_line; ++row) {
        reduce_columns(top + row, first_line, tap, tap > depth.first_tap(z), columns,
                       best_ + row * best_pitch_);
      }
    }
    for (int64_t row = 0; row < rows; ++row) {
      write(outer, z, top + row, left, columns,
            one_line ? lines_ + row * height.stride * pitch_ : best_ + row * best_pitch_);
    }
  }

 private:
  TORCHOPS_INLINE void load(int64_t first_row, int64_t rows, int64_t left) {
    const int64_t inner = args_.inner;
    const int64_t start = args_.width.start(left);
    const int64_t first = std::max<int64_t>(start, 0);
    const int64_t count = std::min(start + padded_columns_, args_.width.input) - first;
    if (left != padded_for_) std::ranges::fill(padded_, -infinity<R>());
    padded_for_ = left;
    for (int64_t row = 0; row < rows; ++row) {
      const void* source = advance(args_.input, args_.dtype,
                                   ((first_row + row) * args_.width.input + first) * inner);
      convert(source, args_.dtype, &padded_[(row * padded_columns_ + first - start) * inner],
              count * inner);
    }
  }

  int64_t phase_size() const { return static_cast<int64_t>(phases_.size()) / args_.width.stride; }

  // Sorts planar cells by their place in a stride, so that each tap reads adjacent ones.
  template <class Stride>
  TORCHOPS_INLINE void split_phases(Stride stride, int64_t count) {
    const R* source = padded_.data();
    R* target = phases_.data();
    const int64_t size = phase_size();
    TORCHOPS_SIMD
    for (int64_t i = 0; i < count; ++i) {
      for (int phase = 0; phase < stride; ++phase)
        target[phase * size + i] = source[i * stride + phase];
    }
  }

  // The same for pixels. Each is moved as a whole vector, whose excess the next overwrites.
  TORCHOPS_INLINE void split_pixel_phases(int64_t count) {
    const int64_t inner = args_.inner;
    const int64_t stride = args_.width.stride;
    for (int64_t phase = 0; phase < lesser<int64_t>(stride, args_.width.extent()); ++phase) {
      const R* source = padded_.data() + phase * inner;
      R* target = phases_.data() + phase * phase_size();
      const auto move = [=](auto lanes) {
        for (int64_t i = 0; i < count; i += inner)
          memcpy(target + i, source + i * stride, lanes * sizeof(R));
      };
      inner <= kLanes / 4 ? move(Int<kLanes / 4>{}) : move(Int<kLanes>{});
    }
  }

  TORCHOPS_INLINE void reduce_rows(int64_t lines, int64_t columns) {
    const int64_t inner = args_.inner;
    const int64_t stride = args_.width.stride;
    const auto sweep = [taps = taps_.data(), kernel = args_.width.kernel](
                           const R* source, int64_t count, Maxima<R> result) {
      fold(kernel, false, count, result, [&](int tap) {
        return [tap, run = source + taps[tap]](int64_t i, R& value, Cell<R>& cell) {
          value = run[i];
          cell = tap;
        };
      });
    };
    if (joined_) {
      if (stride > 1 && inner > 1) split_pixel_phases(lines * pitch_);
      if (stride > 1 && inner == 1)
        stride == 2   ? split_phases(Int<2>{}, lines * pitch_)
        : stride == 3 ? split_phases(Int<3>{}, lines * pitch_)
                      : split_phases(stride, lines * pitch_);
      return sweep(stride > 1 ? phases_.data() : padded_.data(), lines * pitch_, lines_);
    }
    // Lanes past a run spill into the next, which is written after it.
    const int64_t runs = stride == 1 ? 1 : columns;
    for (int64_t line = 0; line < lines; ++line) {
      for (int64_t x = 0; x < runs; ++x) {
        sweep(&padded_[(line * padded_columns_ + x * stride) * inner],
              stride == 1 ? columns * inner : inner, lines_ + (line * pitch_ + x * inner));
      }
    }
  }

  TORCHOPS_INLINE void reduce_columns(int64_t y, int64_t first_line, int depth_tap, bool resume,
                                      int64_t columns, Maxima<R> best) {
    const auto& height = args_.height;
    const int first = height.first_tap(y);
    const int taps = height.end_tap(y) - first;
    const int width = args_.width.kernel;
    const int first_cell = (depth_tap * height.kernel + first) * width;
    const int64_t step = height.dilation * pitch_;
    const Maxima<R> top =
        lines_ + (height.start(y) + int64_t{first} * height.dilation - first_line) * pitch_;
    fold(taps, resume, columns * args_.inner, best, [&](int tap) {
      return [line = top + tap * step, first = first_cell + tap * width](int64_t i, R& value,
                                                                         Cell<R>& cell) {
        value = line.values[i];
        cell = line.cells[i] + first;
      };
    });
  }

  TORCHOPS_INLINE void write(int64_t outer, int64_t z, int64_t y, int64_t left, int64_t columns,
                             Maxima<R> best) {
    const int64_t count = columns * args_.inner;
    const int64_t first =
        (((outer * args_.depth.output + z) * args_.height.output + y) * args_.width.output + left) *
        args_.inner;
    convert(best.values, advance(args_.output, args_.dtype, first), args_.dtype, count);
    if (args_.offsets == nullptr) return;
    Offset* offsets = static_cast<Offset*>(args_.offsets) + first;
    Cell<R> any = 0;
    const Cell<R>* cells = best.cells;
    TORCHOPS_SIMD
    for (int64_t i = 0; i < count; ++i) {
      offsets[i] = static_cast<Offset>(cells[i]);
      any |= cells[i];
    }
    // A window of −inf took no cell, and gets its first.
    for (int64_t i = 0; any < 0 && i < count; ++i) {
      if (cells[i] >= 0) continue;
      offsets[i] = static_cast<Offset>(first_offset(args_, z, y, left + i / args_.inner));
    }
  }

  const PoolForward& args_;
  bool joined_;
  int64_t padded_columns_, pitch_, best_pitch_;
  int64_t padded_for_ = -1;  // the tile column whose padding is in place
  std::vector<R> padded_, phases_, values_;
  std::vector<Cell<R>> cells_;
  std::vector<int64_t> taps_;  // from a window to each cell of its row
  Maxima<R> lines_, best_;
};

}  // namespace

void run(Cpu /*device*/, const PoolForward& args) {
  if (try_pixels(args) || try_small_planes(args) || try_lines(args)) return;
  const TileShape shape(args);
  const int64_t down = ceil_div(args.height.output, shape.rows);
  const int64_t across = ceil_div(args.width.output, shape.columns);
  const int64_t cost = shape.rows * shape.columns * args.inner * args.depth.kernel *
                       (args.height.kernel + args.width.kernel);
  with_real(args.dtype, [&](auto real) {
    with_offset_type(args, [&](auto offset) {
      vectorized_ranges(args.outer * args.depth.output * down * across, cost / 2,
                        [&](int64_t begin, int64_t end) {
                          TileReducer<decltype(real), decltype(offset)> reducer(args, shape);
                          for (int64_t task = begin; task < end; ++task) {
                            const int64_t top = task % down * shape.rows;
                            const int64_t left = task / down % across * shape.columns;
                            const int64_t slice = task / down / across;
                            reducer.run(slice / args.depth.output, slice % args.depth.output, top,
                                        left, std::min(shape.rows, args.height.output - top),
                                        std::min(shape.columns, args.width.output - left));
                          }
                        });
    });
  });
}

}  // namespace torchops
