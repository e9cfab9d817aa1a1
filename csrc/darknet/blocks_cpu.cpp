#include "core/lanes.h"
#include "darknet/blocks.h"

namespace torchops {
namespace {

constexpr int64_t kLeastCopied = 8;  // cells of a row that is worth a call to copy it

// One row of the coarse grid, and the `stride` rows of the fine grid that it stands for. A stride
// and a number of channels that are constants let planar rows vectorise. `copied` counts the
// cells in the periods before this row's.
template <class T, class Stride, class Inner>
TORCHOPS_INLINE void map_row(const Blocks& args, int64_t row, int64_t copied, Stride stride,
                             Inner inner, RealOf<T>* sums) {
  const int64_t width = args.width;
  const int64_t count = width * inner;
  const auto scale = static_cast<RealOf<T>>(args.scale);
  const T* source = static_cast<const T*>(args.source);
  T* target = static_cast<T*>(args.target);
  // Between the copies of one cell, and between adjacent cells.
  const int64_t copy = args.period;
  const int64_t step = copy != 0 && inner > 1 ? inner * stride * stride : inner;
  const int64_t coarse = row * count + copied * (stride * stride - 1);
  // Planar rows vectorise along x, and others along the channels.
  const auto each_cell = [&](const auto& body) {
    if constexpr (std::is_same_v<Inner, Int<1>>) {
      TORCHOPS_SIMD
      for (int64_t x = 0; x < width; ++x) {
        for (int dx = 0; dx < stride; ++dx) body(x, dx, 0);
      }
    } else {
      for (int64_t x = 0; x < width; ++x) {
        for (int dx = 0; dx < stride; ++dx) {
          TORCHOPS_SIMD
          for (int64_t c = 0; c < inner; ++c) body(x, dx, c);
        }
      }
    }
  };
  // Where nothing is reordered, the fine rows are equal, and the first is copied.
  const bool repeats = args.to_fine && copy == 0 && count >= kLeastCopied;
  const auto each = [&](const auto& body) {
    for (int dy = 0; dy < stride; ++dy) {
      const int64_t line = (row * stride + dy) * count * stride;
      if (repeats && dy > 0) {
        std::copy_n(target + line - count * stride, count * stride, target + line);
        continue;
      }
      each_cell([&](int64_t x, int dx, int64_t c) {
        body(line + (x * stride + dx) * inner + c,
             coarse + (dy * stride + dx) * copy + x * step + c, x * inner + c);
      });
    }
  };
  const auto move = [&](const auto& assign) {
    if (args.to_fine)
      return each(
          [=](int64_t fine, int64_t at, int64_t /*i*/) { assign(target[fine], source[at]); });
    each([=](int64_t fine, int64_t at, int64_t /*i*/) { assign(target[at], source[fine]); });
  };
  if (args.to_fine || copy != 0) {
    if constexpr (sizeof(T) == 2) {
      if (scale == 1) return move([](T& to, const T& from) { to.bits = from.bits; });
    }
    return move([=](T& to, const T& from) { put(to, scale * widen(from)); });
  }
  if constexpr (std::is_same_v<Stride, Int<2>> && std::is_same_v<Inner, Int<1>>) {
    const T* upper = source + 4 * row * count;
    const T* lower = upper + 2 * count;
    TORCHOPS_SIMD
    for (int64_t x = 0; x < width; ++x) {
      put(target[coarse + x], scale * (widen(upper[2 * x]) + widen(upper[2 * x + 1]) +
                                       widen(lower[2 * x]) + widen(lower[2 * x + 1])));
    }
    return;
  }
  std::fill_n(sums, count, 0);
  each([=](int64_t fine, int64_t /*at*/, int64_t i) { sums[i] += widen(source[fine]); });
  TORCHOPS_SIMD
  for (int64_t i = 0; i < count; ++i) put(target[coarse + i], scale * sums[i]);
}

bool resamples_pixels(const Blocks& args) {
  return args.stride == 2 && args.period == 0 && args.inner > 1 &&
         (!args.to_fine || args.scale == 1);
}

// A row for a stride of two without copies, over channels that come last. Pixels go in whole
// vectors, and a fine row is written from end to end.
template <class T, class Bytes>
TORCHOPS_INLINE void resample_pixels(Bytes bytes, const Blocks& args, int64_t row) {
  const int64_t inner = args.inner;
  const int64_t count = args.width * inner;
  const auto scale = static_cast<RealOf<T>>(args.scale);
  const T* source = static_cast<const T*>(args.source) + row * count * (args.to_fine ? 1 : 4);
  T* target = static_cast<T*>(args.target) + row * count * (args.to_fine ? 4 : 1);
  const auto repeat = [=](int64_t at) {
    constexpr int64_t kLongPixel = 512 / sizeof(T);
    if (inner >= kLongPixel) {
      std::copy_n(source + at, inner, std::copy_n(source + at, inner, target + 2 * at));
      return;
    }
    each_overlapping_piece(inner, [=](auto size, int64_t c) __attribute__((always_inline)) {
      memcpy(target + 2 * at + c, source + at + c, size * sizeof(T));
      memcpy(target + 2 * at + inner + c, source + at + c, size * sizeof(T));
    });
  };
  const auto add = [=](int64_t at) {
    // Pieces gain only for float16, and for reals that a plain loop would leave to single steps.
    if (std::is_same_v<T, BFloat16> || (sizeof(T) > 2 && (inner < 4 || inner % 16 == 0))) {
      const T* upper = source + 2 * at;
      const T* lower = upper + 2 * count;
      TORCHOPS_SIMD
      for (int64_t c = 0; c < inner; ++c) {
        put(target[at + c], scale * (widen(upper[c]) + widen(upper[c + inner]) + widen(lower[c]) +
                                     widen(lower[c + inner])));
      }
      return;
    }
    each_overlapping_piece(inner, [=](auto size, int64_t c) __attribute__((always_inline)) {
      constexpr int kLanes = decltype(size)::value;
      RealOf<T> cells[4][kLanes];
      TORCHOPS_UNROLL
      for (int n = 0; n < 4; ++n)
        convert_lanes<kLanes>(bytes, source + 2 * (at + n / 2 * count) + n % 2 * inner + c,
                              cells[n]);
      TORCHOPS_SIMD
      for (int i = 0; i < kLanes; ++i)
        cells[0][i] = scale * (cells[0][i] + cells[1][i] + cells[2][i] + cells[3][i]);
      convert_lanes<kLanes>(bytes, cells[0], target + at + c);
    });
  };
  for (int64_t at = 0; at < count; at += inner) args.to_fine ? repeat(at) : add(at);
  if (args.to_fine) std::copy_n(target, 2 * count, target + 2 * count);
}

template <class T>
void map_rows(const Blocks& args, int64_t begin, int64_t end) {
  std::vector<RealOf<T>> sums(args.to_fine ? 0 : args.width * args.inner);
  vectorized([&](auto bytes) {
    const Blocks own = args;
    const bool resamples = resamples_pixels(own);
    for (int64_t row = begin; row < end && resamples; ++row) resample_pixels<T>(bytes, own, row);
    const int64_t count = own.width * own.inner;
    int64_t copied = own.period == 0 ? 0 : begin * count / own.period * own.period;
    for (int64_t row = begin; row < end && !resamples; ++row) {
      if (own.period > 0 && row * count >= copied + own.period) copied = row * count;
      const auto with_stride = [&](auto inner) {
        own.stride == 2 ? map_row<T>(own, row, copied, Int<2>{}, inner, sums.data())
                        : map_row<T>(own, row, copied, own.stride, inner, sums.data());
      };
      own.inner > 1 ? with_stride(own.inner) : with_stride(Int<1>{});
    }
  });
}

// Sums of float16 go through float32 copies of a few rows, which hardware converts.
void sum_halves(const Blocks& args, int64_t begin, int64_t end) {
  constexpr int64_t kStaged = 4096;
  const int64_t coarse = args.width * args.inner;
  const int64_t fine = coarse * args.stride * args.stride;
  const int64_t step = std::max<int64_t>(kStaged / fine, 1);
  Staging<float> source, target;
  Blocks staged = args;
  for (int64_t row = begin; row < end; row += step) {
    const int64_t rows = std::min(step, end - row);
    staged.source = source.read(args.source, args.dtype, row * fine, rows * fine);
    staged.target = target.target(args.target, args.dtype, row * coarse, rows * coarse);
    map_rows<float>(staged, 0, rows);
    target.commit(args.target, args.dtype, row * coarse, rows * coarse);
  }
}

}  // namespace

void run(Cpu /*device*/, const Blocks& args) {
  parallel_ranges(args.rows, args.width * args.inner * args.stride * args.stride,
                  [&](int64_t begin, int64_t end) {
                    if (args.dtype == DType::float16 && !args.to_fine && args.period == 0 &&
                        !resamples_pixels(args))
                      return sum_halves(args, begin, end);
                    with_storage(args.dtype,
                                 [&](auto type) { map_rows<decltype(type)>(args, begin, end); });
                  });
}

}  // namespace torchops
