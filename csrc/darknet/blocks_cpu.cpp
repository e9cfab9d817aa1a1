#include "core/cpu.h"
#include "darknet/blocks.h"

namespace torchops {
namespace {

// One row of the coarse grid, and the `stride` rows of the fine grid that it stands for. A stride
// and a number of channels that are constants let planar rows vectorise.
template <class T, class Stride, class Inner>
TORCHOPS_INLINE void map_row(const Blocks& args, int64_t row, Stride stride, Inner inner,
                             RealOf<T>* sums) {
  const int64_t width = args.width;
  const int64_t count = width * inner;
  const auto scale = static_cast<RealOf<T>>(args.scale);
  const T* source = static_cast<const T*>(args.source);
  T* target = static_cast<T*>(args.target);
  // Between the copies of one cell, and between adjacent cells.
  const int64_t copy = args.period;
  const int64_t step = copy != 0 && inner > 1 ? inner * stride * stride : inner;
  const int64_t coarse =
      row * count + (copy == 0 ? 0 : row * count / copy * copy * (stride * stride - 1));
  // Planar rows vectorise along x, and others along the channels.
  const auto each_cell = [&](const auto& body, auto places) {
    if constexpr (std::is_same_v<Inner, Int<1>>) {
      TORCHOPS_SIMD
      for (int64_t x = 0; x < width; ++x) {
        for (int dx = 0; dx < places; ++dx) body(x, dx, 0);
      }
    } else {
      for (int64_t x = 0; x < width; ++x) {
        for (int dx = 0; dx < places; ++dx) {
          TORCHOPS_SIMD
          for (int64_t c = 0; c < inner; ++c) body(x, dx, c);
        }
      }
    }
  };
  // Where nothing is reordered, the fine rows are equal, and the first is copied.
  const bool repeats = args.to_fine && copy == 0;
  const auto each = [&](const auto& body) {
    for (int dy = 0; dy < stride; ++dy) {
      const int64_t line = (row * stride + dy) * count * stride;
      if (repeats && dy > 0) {
        std::copy_n(target + line - count * stride, count * stride, target + line);
        continue;
      }
      each_cell(
          [&](int64_t x, int dx, int64_t c) {
            body(line + (x * stride + dx) * inner + c,
                 coarse + (dy * stride + dx) * copy + x * step + c, x * inner + c);
          },
          stride);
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
  if constexpr (std::is_same_v<Stride, Int<2>>) {
    const T* upper = source + 4 * row * count;
    const T* lower = upper + 2 * count;
    return each_cell(
        [=](int64_t x, int /*dx*/, int64_t c) {
          const int64_t at = 2 * x * inner + c;
          put(target[coarse + x * inner + c],
              scale * (widen(upper[at]) + widen(upper[at + inner]) + widen(lower[at]) +
                       widen(lower[at + inner])));
        },
        Int<1>{});
  }
  std::fill_n(sums, count, 0);
  each([=](int64_t fine, int64_t /*at*/, int64_t i) { sums[i] += widen(source[fine]); });
  TORCHOPS_SIMD
  for (int64_t i = 0; i < count; ++i) put(target[coarse + i], scale * sums[i]);
}

}  // namespace

void run(Cpu /*device*/, const Blocks& args) {
  with_storage(args.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t count = args.width * args.inner;
    vectorized_ranges(args.rows, count * args.stride * args.stride,
                      [&](int64_t begin, int64_t end) {
                        std::vector<RealOf<T>> sums(args.to_fine ? 0 : count);
                        const Blocks own = args;
                        for (int64_t row = begin; row < end; ++row) {
                          const auto with_stride = [&](auto inner) {
                            own.stride == 2 ? map_row<T>(own, row, Int<2>{}, inner, sums.data())
                                            : map_row<T>(own, row, own.stride, inner, sums.data());
                          };
                          own.inner > 1 ? with_stride(own.inner) : with_stride(Int<1>{});
                        }
                      });
  });
}

}  // namespace torchops
