#include "gauss_newton/point_groups.cuh"
#include "gauss_newton/warp.h"

namespace torchops {
namespace {

constexpr int kTapsAhead = 4;

// The rows and weights of a few taps, loaded together. Those past the last repeat it.
template <class S>
struct Taps {
  int64_t rows[kTapsAhead];
  S weights[kTapsAhead];

  __device__ __forceinline__ Taps(const Warp& args, int64_t point, int64_t problem, int64_t first) {
    bool inside = true;
    TORCHOPS_UNROLL
    for (int t = 0; t < kTapsAhead; ++t) {
      const int64_t tap = point * args.taps + min(first + t, args.taps - 1);
      const int64_t row = args.index_at(tap);
      inside &= row >= 0 && row < args.rows;
      rows[t] = problem * args.rows + row;
      weights[t] = read_as<S>(args.weight, args.weight_dtype, tap);
    }
    TORCHOPS_DEVICE_CHECK(inside, "warp: an index is outside the rows of input");
  }
};

// `Gaps` is a kernel of its own, as strides would slow a dense input by up to a quarter.
template <class S, class T, int V, bool Gaps>
__global__ void __launch_bounds__(kPointThreads)
    warp_forward_kernel(WarpForward args, PointGroups groups) {
  const int64_t point = groups.point();
  if (point >= groups.count) return;
  const int64_t problem = groups.problem();
  const Taps<S> first_taps(args, point, problem, 0);
  // Rows are counted over the batch.
  const auto offset = [&](int64_t row, int64_t channel) {
    if constexpr (!Gaps) return row * args.channels + channel;
    const auto& strides = args.input_strides;
    return problem * strides[0] + (row - problem * args.rows) * strides[1] + channel * strides[2];
  };

#pragma unroll 2
  for (int64_t c = groups.lane() * V; c < args.channels; c += groups.lanes * V) {
    S sums[V] = {};
    const auto add = [&](const Taps<S>& taps, int count) {
      S x[kTapsAhead][V];
      TORCHOPS_UNROLL
      for (int t = 0; t < kTapsAhead; ++t)
        Reader<S, T>(args.input).load(offset(taps.rows[t], c), x[t]);
      TORCHOPS_UNROLL
      for (int i = 0; i < kTapsAhead * V; ++i) {
        if (i / V < count) sums[i % V] += taps.weights[i / V] * x[i / V][i % V];
      }
    };
    const auto count_from = [&](int64_t first) {
      return static_cast<int>(min(args.taps - first, int64_t{kTapsAhead}));
    };
    add(first_taps, count_from(0));
#pragma unroll 1
    for (int64_t first = kTapsAhead; first < args.taps; first += kTapsAhead)
      add(Taps<S>(args, point, problem, first), count_from(first));
    store(static_cast<T*>(args.output) + point * args.channels + c, sums);
  }
}

template <class S, class T, int V, bool Repeatable>
__global__ void __launch_bounds__(kPointThreads)
    warp_backward_kernel(WarpBackward args, PointGroups groups) {
  using R = PartOf<S>;
  const bool active = groups.point() < groups.count;
  const int64_t point = active ? groups.point() : 0;
  const int64_t problem = active ? groups.problem() : 0;
  const Reader<R, T> grad_output(static_cast<const T*>(args.grad_output) + point * args.channels,
                                 nullptr);
  for (int64_t first = 0; first < args.taps; first += kTapsAhead) {
    const Taps<S> taps(args, point, problem, first);
    R dots[kTapsAhead] = {};
    for (int64_t c = groups.lane() * V; active && c < args.channels; c += groups.lanes * V) {
      R grad[V];
      grad_output.load(c, grad);
      if (args.grad_weight != nullptr) {
        TORCHOPS_UNROLL
        for (int t = 0; t < kTapsAhead; ++t) {
          S x[V];
          Reader<S, T>(args.input).load(taps.rows[t] * args.channels + c, x);
          TORCHOPS_UNROLL
          for (int v = 0; v < V; ++v) dots[t] += grad[v] * leading(x[v]);
        }
      }
      TORCHOPS_UNROLL
      for (int t = 0; t < kTapsAhead; ++t) {
        if (args.grad_input.sums == nullptr || first + t >= args.taps) break;
        R terms[V];
        TORCHOPS_UNROLL
        for (int v = 0; v < V; ++v) terms[v] = grad[v] * leading(taps.weights[t]);
        args.grad_input.template add<Repeatable>(point * args.taps + first + t, 0, taps.rows[t],
                                                 args.channels, c, terms);
      }
    }
    if (args.grad_weight == nullptr) continue;
    sum_over_lanes(dots, groups.lanes);
    TORCHOPS_UNROLL
    for (int t = 0; t < kTapsAhead; ++t) {
      if (active && groups.lane() == (t & (groups.lanes - 1)) && first + t < args.taps) {
        store_as(args.grad_weight, args.weight_dtype, point * args.taps + first + t, dots[t]);
      }
    }
  }
}

}  // namespace

void run(const Gpu& gpu, const WarpForward& args) {
  with_packed_types(
      args.dtype, args.dual, args.channels % kChannelPack == 0 && !args.has_gaps,
      [&](auto scalar, auto type, auto pack) {
        // Each lane takes several packs, which shares its work on the indices.
        const int64_t packs = args.channels / pack;
        const PointGroups groups(
            args.batch, args.points,
            packs <= 4 ? packs : std::max<int64_t>(packs / 4, pack == 1 && packs <= 8 ? 1 : 4));
        using S = decltype(scalar);
        using T = decltype(type);
        constexpr bool kReadsGaps = pack == 1 && std::is_floating_point_v<S>;
        launch(gpu,
               args.has_gaps ? warp_forward_kernel<S, T, pack, kReadsGaps>
                             : warp_forward_kernel<S, T, pack, false>,
               groups.grid(), args, groups);
      });
}

void run(const Gpu& gpu, const WarpBackward& args) {
  with_packed_types(args.dtype, args.dual, args.channels % kChannelPack == 0,
                    [&](auto scalar, auto type, auto pack) {
                      const PointGroups groups(args.batch, args.points, args.channels / pack);
                      with_flag(args.grad_input.rows != nullptr, [&](auto repeatable) {
                        launch(gpu,
                               warp_backward_kernel<decltype(scalar), decltype(type),
                                                    decltype(pack)::value, repeatable>,
                               groups.grid(), args, groups);
                      });
                    });
}

}  // namespace torchops
