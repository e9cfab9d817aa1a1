#include <array>

#include "core/lanes.h"
#include "gauss_newton/scatter_cpu.h"
#include "gauss_newton/warp.h"

namespace torchops {
namespace {

void check_indices(const Warp& args) {
  parallel_ranges(args.batch * args.points * args.taps, 1, [&](int64_t begin, int64_t end) {
    uint64_t largest = 0;
    with_word(args.wide_index ? 8 : 4, [&](auto word) {
      const auto* rows = static_cast<const std::make_signed_t<decltype(word)>*>(args.index);
      vectorized([&](auto /*bytes*/) {
        uint64_t running = 0;
        for (int64_t tap = begin; tap < end; ++tap)
          running = greater(running, static_cast<uint64_t>(rows[tap]));
        largest = running;
      });
    });
    if (largest < static_cast<uint64_t>(args.rows)) return;
    throw_index_error("warp: expected every index in [0, " + std::to_string(args.rows) +
                      "), the rows of input, but got " +
                      std::to_string(static_cast<int64_t>(largest)));
  });
}

// Points [begin, end) of one problem. A constant number of taps lets their loop unroll.
template <class S, class T, class Bytes, class Taps>
TORCHOPS_INLINE void blend(Bytes bytes, const WarpForward& args, int64_t begin, int64_t end,
                           Taps taps, const Staged<S>& weights) {
  const int64_t channels = args.channels;
  const auto input = Reader<S, T>(args.input) + begin / args.points * args.input_strides[0];
  auto starts = [&] {
    if constexpr (std::is_integral_v<Taps>) {
      return std::vector<int64_t>(taps);
    } else {
      return std::array<int64_t, Taps::value>{};
    }
  }();
  // Two or three channels go as one piece, which reads into the next row and writes into the next
  // point.
  constexpr int kPiece = 4;
  const int64_t last_start =
      channels < kPiece && !args.has_gaps ? args.rows * channels - kPiece : -1;
  for (int64_t point = begin; point < end; ++point) {
    int64_t furthest = 0;
    for (int64_t t = 0; t < taps; ++t) {
      starts[t] = args.index_at(point * taps + t) * args.input_strides[1];
      furthest = greater(furthest, starts[t]);
    }
    const Staged<S> own = weights + (point - begin) * taps;
    T* output = static_cast<T*>(args.output) + point * channels;
    const auto channel = [&](int64_t c, int64_t step) {
      PartOf<S> sum = 0;
      for (int64_t t = 0; t < taps; ++t) sum += leading(own[t] * input[starts[t] + c * step]);
      put(output[c], sum);
    };
    const auto piece = [&](auto size, int64_t first) __attribute__((always_inline)) {
      constexpr int kLanes = decltype(size)::value;
      if constexpr (sizeof(T) == 2 && !kIsDual<S>) {
        float sums[kLanes] = {};
        for (int64_t t = 0; t < taps; ++t) {
          float values[kLanes];
          convert_lanes<kLanes>(bytes, input.value + starts[t] + first, values);
          TORCHOPS_SIMD
          for (int i = 0; i < kLanes; ++i) sums[i] += own[t] * values[i];
        }
        convert_lanes<kLanes>(bytes, sums, output + first);
      } else {
        TORCHOPS_SIMD
        for (int i = 0; i < kLanes; ++i) channel(first + i, 1);
      }
    };
    if (channels == 1) {
      piece(Int<1>{}, 0);
    } else if (furthest <= last_start) {
      // The last point takes the same path, or its rounding would depend on the number of threads.
      T spare[kPiece];
      T* target = output;
      if (point + 1 == end) output = spare;
      piece(Int<kPiece>{}, 0);
      if (target != output) std::copy_n(spare, channels, target);
    } else if (kIsDual<S> || args.input_strides[2] == 1) {
      each_overlapping_piece(channels, piece);
    } else {
      TORCHOPS_SIMD
      for (int64_t c = 0; c < channels; ++c) channel(c, args.input_strides[2]);
    }
  }
}

template <class S, class T>
void forward(const WarpForward& shared_args) {
  constexpr int64_t kChunk = 512;
  parallel_ranges(
      shared_args.batch * shared_args.points, shared_args.channels * shared_args.taps,
      [&](int64_t begin, int64_t end) {
        InputStaging<S> staging;
        vectorized([&](auto bytes) {
          const WarpForward args = shared_args;
          for (int64_t first = begin, last = 0; first < end; first = last) {
            last = std::min({first + kChunk, end, (first / args.points + 1) * args.points});
            const Staged<S> weights = staging.read(args.weight, args.weight_dtype,
                                                   first * args.taps, (last - first) * args.taps);
            args.taps == 4 ? blend<S, T>(bytes, args, first, last, Int<4>{}, weights)
                           : blend<S, T>(bytes, args, first, last, args.taps, weights);
          }
        });
      });
}

template <class S, class T, class Step>
void weight_backward(const WarpBackward& args, Step step) {
  const int64_t channels = args.channels;
  vectorized_ranges(
      args.batch * args.points, channels * args.taps, [&](int64_t begin, int64_t end) {
        for (int64_t point = begin; point < end; ++point) {
          const T* grad = static_cast<const T*>(args.grad_output) + point * channels;
          const auto input = Reader<S, T>(args.input) + point / args.points * args.input_strides[0];
          for (int64_t tap = point * args.taps; tap < (point + 1) * args.taps; ++tap) {
            const auto row = input + args.index_at(tap) * args.input_strides[1];
            PartOf<S> sum[1] = {};
            add_terms<true>(channels, sum, [&](int64_t c, auto& term) {
              term[0] = widen(grad[c]) * leading(row[c * step]);
            });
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
    using S = decltype(scalar);
    using T = decltype(type);
    if (args.grad_weight != nullptr) {
      const int64_t step = args.input_strides[2];
      step == 1 ? weight_backward<S, T>(args, Int<1>{}) : weight_backward<S, T>(args, step);
    }
    if (args.grad_input.sums != nullptr) input_backward<S, T>(args);
  });
}

}  // namespace torchops
