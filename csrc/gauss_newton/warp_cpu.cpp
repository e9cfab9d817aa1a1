#include "gauss_newton/scatter_cpu.h"
#include "gauss_newton/warp.h"

namespace torchops {
namespace {

void check_indices(const Warp& args) {
  parallel_ranges(args.batch * args.points * args.taps, 1, [&](int64_t begin, int64_t end) {
    for (int64_t tap = begin; tap < end; ++tap) {
      const int64_t row = args.index_at(tap);
      if (row >= 0 && row < args.rows) continue;
      throw_index_error("warp: expected every index in [0, " + std::to_string(args.rows) +
                        "), the rows of input, but got " + std::to_string(row));
    }
  });
}

template <class S, class T>
void forward(const WarpForward& args) {
  constexpr int64_t kChunk = 256;
  const int64_t channels = args.channels;
  vectorized_ranges(
      args.batch * args.points, channels * args.taps, [&](int64_t begin, int64_t end) {
        for (int64_t point = begin; point < end; ++point) {
          const auto input = Reader<S, T>(args.input) + point / args.points * args.rows * channels;
          for (int64_t first = 0; first < channels; first += kChunk) {
            const int64_t count = std::min(kChunk, channels - first);
            PartOf<S> sums[kChunk];
            for (int64_t t = 0; t < args.taps; ++t) {
              const S weight = read_as<S>(args.weight, args.weight_dtype, point * args.taps + t);
              const auto row = input + (args.index_at(point * args.taps + t) * channels + first);
              TORCHOPS_SIMD
              for (int64_t c = 0; c < count; ++c)
                sums[c] = (t == 0 ? 0 : sums[c]) + leading(weight * row[c]);
            }
            T* output = static_cast<T*>(args.output) + point * channels + first;
            TORCHOPS_SIMD
            for (int64_t c = 0; c < count; ++c) put(output[c], sums[c]);
          }
        }
      });
}

template <class S, class T>
void weight_backward(const WarpBackward& args) {
  const int64_t channels = args.channels;
  vectorized_ranges(
      args.batch * args.points, channels * args.taps, [&](int64_t begin, int64_t end) {
        for (int64_t point = begin; point < end; ++point) {
          const T* grad = static_cast<const T*>(args.grad_output) + point * channels;
          const auto input = Reader<S, T>(args.input) + point / args.points * args.rows * channels;
          for (int64_t tap = point * args.taps; tap < (point + 1) * args.taps; ++tap) {
            const auto row = input + args.index_at(tap) * channels;
            PartOf<S> sum[1] = {};
            add_terms(channels, sum,
                      [&](int64_t c, auto& term) { term[0] = widen(grad[c]) * leading(row[c]); });
            store_as(args.grad_weight, args.weight_dtype, tap, sum[0]);
          }
        }
      });
}

template <class S, class T>
void input_backward(const WarpBackward& args) {
  const int64_t channels = args.channels;
  for_each_channel_block(
      args.batch, channels, args.points * args.taps, [&](int64_t b, int64_t first, int64_t last) {
        for (int64_t point = b * args.points; point < (b + 1) * args.points; ++point) {
          const T* grad = static_cast<const T*>(args.grad_output) + point * channels;
          for (int64_t tap = point * args.taps; tap < (point + 1) * args.taps; ++tap) {
            const auto weight = leading(read_as<S>(args.weight, args.weight_dtype, tap));
            auto* sums = static_cast<PartOf<S>*>(args.grad_input.sums) +
                         (b * args.rows + args.index_at(tap)) * channels;
            TORCHOPS_SIMD
            for (int64_t c = first; c < last; ++c) sums[c] += weight * widen(grad[c]);
          }
        }
      });
}

}  // namespace

void run(Cpu /*device*/, const WarpForward& args) {
  check_indices(args);
  with_types(args.dtype, args.dual,
             [&](auto scalar, auto type) { forward<decltype(scalar), decltype(type)>(args); });
}

void run(Cpu /*device*/, const WarpBackward& args) {
  check_indices(args);
  with_types(args.dtype, args.dual, [&](auto scalar, auto type) {
    if (args.grad_weight != nullptr) weight_backward<decltype(scalar), decltype(type)>(args);
    if (args.grad_input.sums != nullptr) input_backward<decltype(scalar), decltype(type)>(args);
  });
}

}  // namespace torchops
