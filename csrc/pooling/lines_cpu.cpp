// One pass, straight from the input. Copying tiles would take longer than the comparisons.
#include "pooling/lines_cpu.h"

#include "core/cpu.h"

namespace torchops {
namespace {

constexpr int kMostTaps = 4, kLongestStride = 3;

// The `later` lines that follow are reduced after this one.
template <int Taps, int Stride, class R>
TORCHOPS_INLINE void reduce_line(const PoolAxis<int64_t>& axis, const R* input, R* output,
                                 int64_t later) {
  const auto maximum = [](const R* cells) __attribute__((always_inline)) {
    R best = cells[0];
    for (int k = 1; k < Taps; ++k) best = replaces(cells[k], best) ? cells[k] : best;
    return best;
  };
  // A single window would take branches, which no processor can predict.
  const auto at_edge = [&](int64_t window) {
    const int64_t start = axis.start(window);
    R best = input[greater<int64_t>(start, 0)];
    for (int k = 1; k < Taps; ++k) {
      const R cell = input[std::clamp<int64_t>(start + k, 0, axis.input - 1)];
      best = either(replaces(cell, best), cell, best);
    }
    output[window] = best;
  };
  const int64_t begin = lesser<int64_t>(ceil_div(axis.padding, Stride), axis.output);
  const int64_t end =
      std::clamp((axis.input + axis.padding - Taps + Stride) / Stride, begin, axis.output);
  for (int64_t window = 0; window < begin; ++window) at_edge(window);
  // Whole vectors, whose excess the later lines overwrite. Unless windows tile the line, GCC leaves
  // the last to a single step.
  constexpr int64_t kLanes = 64 / sizeof(R), kSingle = Stride == 1 || Stride == Taps ? 0 : 1;
  const bool has_room = later * axis.output > kLanes && later * axis.input > kLanes * Stride + Taps;
  const int64_t count =
      has_room && begin < end ? round_up(end - begin - kSingle, kLanes) + kSingle : end - begin;
  const R* cells = input + axis.start(begin);
  R* maxima = output + begin;
  TORCHOPS_SIMD
  for (int64_t i = 0; i < count; ++i) maxima[i] = maximum(cells + i * Stride);
  for (int64_t window = end; window < axis.output; ++window) at_edge(window);
}

}  // namespace

bool try_lines(const PoolForward& args) {
  const PoolAxis<int64_t>& axis = args.width;
  if (args.offsets != nullptr || args.inner > 1 || size_of(args.dtype) == 2 ||
      args.depth.input * args.depth.kernel * args.height.kernel * args.height.stride > 1 ||
      axis.kernel < 2 || axis.kernel > kMostTaps || axis.stride > kLongestStride ||
      axis.dilation > 1)
    return false;
  with_real(args.dtype, [&](auto real) {
    using R = decltype(real);
    with_bound<2, 3, kMostTaps>(axis.kernel, [&](auto taps) {
      with_bound<1, 2, kLongestStride>(axis.stride, [&](auto stride) {
        vectorized_ranges(
            args.outer * args.height.input, axis.input, [&](int64_t begin, int64_t end) {
              for (int64_t line = begin; line < end; ++line) {
                reduce_line<decltype(taps)::value, decltype(stride)::value>(
                    axis, static_cast<const R*>(args.input) + line * axis.input,
                    static_cast<R*>(args.output) + line * axis.output, end - line - 1);
              }
            });
      });
    });
  });
  return true;
}

}  // namespace torchops
