#include "gauss_newton/sample_math.h"
#include "gauss_newton/scatter_cpu.h"

namespace torchops {
namespace {

// The pixels of one point. `Adjacent` channels make a loop over them vectorise.
template <class S, class T, bool Adjacent>
struct Patch {
  static constexpr bool adjacent = Adjacent;

  Reader<S, T> pixels[kSampleTaps];
  int64_t channel_stride;

  TORCHOPS_INLINE Patch(const Sample& args, const Stencil<S>& stencil, int64_t problem)
      : channel_stride(args.channel_stride()) {
    const auto image = Reader<S, T>(args.features) + problem * args.channels * args.pixels();
    TORCHOPS_UNROLL
    for (int t = 0; t < kSampleTaps; ++t)
      pixels[t] = image + stencil.pixel(t, args.width) * args.pixel_stride();
  }

  TORCHOPS_INLINE void load(int64_t c, S (&taps)[kSampleTaps]) const {
    TORCHOPS_UNROLL
    for (int t = 0; t < kSampleTaps; ++t) taps[t] = pixels[t][Adjacent ? c : c * channel_stride];
    if (!Adjacent) asm("");  // gathers would be slower
  }
};

// Calls visit(point, stencil, patch) for every point.
template <class S, class T, class Visit>
void for_each_patch(const Sample& args, const Visit& visit) {
  constexpr int kLeastVectorChannels = 4;
  const auto walk = [&](auto adjacent) {
    return [&](int64_t begin, int64_t end) {
      int64_t problem = begin / args.points;
      for (int64_t point = begin; point < end; ++point) {
        if (point == (problem + 1) * args.points) ++problem;
        const Stencil<S> stencil = stencil_at<S>(args, point);
        visit(point, stencil, Patch<S, T, decltype(adjacent)::value>(args, stencil, problem));
      }
    };
  };
  const int64_t count = args.batch * args.points;
  if constexpr (!kIsDual<S>) {
    if (args.channels_last && args.channels >= kLeastVectorChannels) {
      return vectorized_ranges(count, kSampleTaps * args.channels, walk(std::true_type{}));
    }
  }
  vectorized_ranges(count, kSampleTaps * args.channels, walk(std::false_type{}));
}

template <class T>
TORCHOPS_INLINE Jet<RealOf<T>> incoming(const SampleBackward& args, int64_t i) {
  const T* gradient = static_cast<const T*>(args.grad_gradient);
  return {widen(static_cast<const T*>(args.grad_values)[i]), widen(gradient[2 * i]),
          widen(gradient[2 * i + 1])};
}

template <class S, class T>
void forward(const SampleForward& args) {
  const int64_t channels = args.channels;
  for_each_patch<S, T>(args, [&](int64_t point, const Stencil<S>& stencil, const auto& patch) {
    T* values = static_cast<T*>(args.values) + point * channels;
    T* gradient = static_cast<T*>(args.gradient) + 2 * point * channels;
    args.valid[point] = stencil.valid();
    if (!stencil.valid()) {
      std::fill_n(values, channels, T{});
      std::fill_n(gradient, 2 * channels, T{});
      return;
    }
    const auto piece = [&](auto size, int64_t first) __attribute__((always_inline)) {
      const int64_t lanes = size;
      TORCHOPS_SIMD
      for (int64_t lane = 0; lane < lanes; ++lane) {
        const int64_t c = first + lane;
        S taps[kSampleTaps];
        patch.load(c, taps);
        const Jet<S> jet = stencil.sample(taps);
        put(values[c], leading(jet.value));
        put(gradient[2 * c], leading(jet.x));
        put(gradient[2 * c + 1], leading(jet.y));
      }
    };
    if constexpr (std::decay_t<decltype(patch)>::adjacent) {
      // A loop over 16-bit values leaves up to 15 of them to single steps.
      if (channels % 16 != 0 && (sizeof(T) > 2 || channels >= 8))
        return each_overlapping_piece(channels, piece);
    }
    piece(channels, 0);
  });
}

template <class S, class T>
void points_backward(const SampleBackward& args) {
  using R = PartOf<S>;
  for_each_patch<S, T>(args, [&](int64_t point, const Stencil<S>& stencil, const auto& patch) {
    R sums[2] = {};
    add_terms(stencil.valid() ? args.channels : 0, sums, [&](int64_t c, R(&terms)[2]) {
      S taps[kSampleTaps];
      patch.load(c, taps);
      stencil.point_backward(taps, incoming<T>(args, point * args.channels + c), terms);
    });
    store(static_cast<R*>(args.grad_coordinates) + 2 * point, sums);
  });
}

template <class S, class T>
void features_backward(const SampleBackward& args) {
  using R = PartOf<S>;
  const int64_t channels = args.channels;
  for_each_channel_block(
      args.batch, channels, args.points * kSampleTaps, [&](int64_t b, int64_t first, int64_t last) {
        R* image = static_cast<R*>(args.grad_features.sums) + b * args.pixels() * channels;
        for (int64_t point = b * args.points; point < (b + 1) * args.points; ++point) {
          const Stencil<S> stencil = stencil_at<S>(args, point);
          if (!stencil.valid()) continue;
          const auto add_channel = [&](int64_t c) {
            R terms[kSampleTaps];
            stencil.taps_backward(incoming<T>(args, point * channels + c), terms);
            TORCHOPS_UNROLL
            for (int t = 0; t < kSampleTaps; ++t)
              image[stencil.pixel(t, args.width) * channels + c] += terms[t];
          };
          // At the border taps coincide, and a vectorised loop may assume that they do not.
          if (last - first >= 4 &&
              stencil.x.cells[3] - stencil.x.cells[0] + stencil.y.cells[3] - stencil.y.cells[0] ==
                  6) {
            TORCHOPS_SIMD
            for (int64_t c = first; c < last; ++c) add_channel(c);
          } else {
            for (int64_t c = first; c < last; ++c) {
              add_channel(c);
              asm("");
            }
          }
        }
      });
}

}  // namespace

void run(Cpu /*device*/, const SampleForward& args) {
  with_types(args.dtype, args.dual,
             [&](auto scalar, auto type) { forward<decltype(scalar), decltype(type)>(args); });
}

void run(Cpu /*device*/, const SampleBackward& args) {
  with_types(args.dtype, args.dual, [&](auto scalar, auto type) {
    if (args.grad_coordinates != nullptr) points_backward<decltype(scalar), decltype(type)>(args);
    if (args.grad_features.sums != nullptr)
      features_backward<decltype(scalar), decltype(type)>(args);
  });
}

}  // namespace torchops
