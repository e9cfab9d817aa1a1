#include "gauss_newton/point_groups.cuh"
#include "gauss_newton/sample_math.h"

namespace torchops {
namespace {

template <class S, class T, int V>
__device__ __forceinline__ void load_taps(const Sample& args, const Stencil<S>& stencil,
                                          int64_t problem, int64_t c, S (&taps)[V][kSampleTaps]) {
  const auto features = Reader<S, T>(args.features) +
                        (problem * args.channels * args.pixels() + c * args.channel_stride());
  TORCHOPS_UNROLL
  for (int t = 0; t < kSampleTaps; ++t) {
    S pack[V];
    features.load(uint64_t{static_cast<uint32_t>(stencil.pixel(t, args.width))} *
                      static_cast<uint32_t>(args.pixel_stride()),
                  pack);
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) taps[v][t] = pack[v];
  }
}

template <class S, class T, int V>
__global__ void __launch_bounds__(kPointThreads)
    sample_forward_kernel(SampleForward args, PointGroups groups) {
  const int64_t point = groups.point();
  if (point >= groups.count) return;
  const Stencil<S> stencil = stencil_at<S>(args, point);
  if (groups.lane() == 0) args.valid[point] = stencil.valid();
#pragma unroll 1
  for (int64_t c = groups.lane() * V; c < args.channels; c += groups.lanes * V) {
    S values[V] = {};
    S gradient[2 * V] = {};
    if (stencil.valid()) {
      S taps[V][kSampleTaps];
      load_taps<S, T>(args, stencil, groups.problem(), c, taps);
      TORCHOPS_UNROLL
      for (int v = 0; v < V; ++v) {
        const Jet<S> jet = stencil.sample(taps[v]);
        values[v] = jet.value;
        gradient[2 * v] = jet.x;
        gradient[2 * v + 1] = jet.y;
      }
    }
    store(static_cast<T*>(args.values) + point * args.channels + c, values);
    store(static_cast<T*>(args.gradient) + 2 * (point * args.channels + c), gradient);
  }
}

template <class S, class T, int V, bool Repeatable>
__global__ void __launch_bounds__(kPointThreads)
    sample_backward_kernel(SampleBackward args, PointGroups groups) {
  using R = PartOf<S>;
  const bool active = groups.point() < groups.count;
  const int64_t point = active ? groups.point() : 0;
  const int64_t problem = groups.problem();
  Stencil<S> stencil = stencil_at<S>(args, point);
  R grad_point[2] = {};
#pragma unroll 1
  for (int64_t c = groups.lane() * V; active && stencil.valid() && c < args.channels;
       c += groups.lanes * V) {
    // Hoisted out of this loop, the taps' addresses would take fifty registers.
    TORCHOPS_UNROLL
    for (int& cell : stencil.y.cells) asm volatile("" : "+r"(cell));
    R values[V];
    R gradient[2 * V];
    Reader<R, T>(Input{args.grad_values}).load(point * args.channels + c, values);
    Reader<R, T>(Input{args.grad_gradient}).load(2 * (point * args.channels + c), gradient);
    const auto grad = [&](int v) {
      return Jet<R>{values[v], gradient[2 * v], gradient[2 * v + 1]};
    };
    if (args.grad_coordinates != nullptr) {
      S taps[V][kSampleTaps];
      load_taps<S, T>(args, stencil, problem, c, taps);
      TORCHOPS_UNROLL
      for (int v = 0; v < V; ++v) {
        R terms[2];
        stencil.point_backward(taps[v], grad(v), terms);
        grad_point[0] += terms[0];
        grad_point[1] += terms[1];
      }
    }
    if (args.grad_features.sums == nullptr) continue;
    R grad_taps[V][kSampleTaps];
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) stencil.taps_backward(grad(v), grad_taps[v]);
    TORCHOPS_UNROLL
    for (int t = 0; t < kSampleTaps; ++t) {
      R terms[V];
      TORCHOPS_UNROLL
      for (int v = 0; v < V; ++v) terms[v] = grad_taps[v][t];
      args.grad_features.template add<Repeatable>(point * kSampleTaps + t, problem * args.pixels(),
                                                  stencil.pixel(t, args.width), args.channels, c,
                                                  terms);
    }
  }
  if (args.grad_coordinates == nullptr) return;
  sum_over_lanes(grad_point, groups.lanes);
  if (active && groups.lane() == 0)
    store(static_cast<R*>(args.grad_coordinates) + 2 * point, grad_point);
}

bool is_packed(const Sample& args) {
  return args.channels_last && args.channels % kChannelPack == 0;
}

}  // namespace

void run(const Gpu& gpu, const SampleForward& args) {
  with_packed_types(args.dtype, args.dual, is_packed(args), [&](auto scalar, auto type, auto pack) {
    const PointGroups groups(args.batch, args.points, args.channels / pack);
    launch(gpu, sample_forward_kernel<decltype(scalar), decltype(type), pack>, groups.grid(), args,
           groups);
  });
}

void run(const Gpu& gpu, const SampleBackward& args) {
  with_packed_types(args.dtype, args.dual, is_packed(args), [&](auto scalar, auto type, auto pack) {
    const PointGroups groups(args.batch, args.points, args.channels / pack);
    with_flag(args.grad_features.rows != nullptr, [&](auto repeatable) {
      launch(gpu,
             sample_backward_kernel<decltype(scalar), decltype(type), decltype(pack)::value,
                                    repeatable>,
             groups.grid(), args, groups);
    });
  });
}

}  // namespace torchops
