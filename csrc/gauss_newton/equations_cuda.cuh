// What the GPU kernels of equation_construction share: a group of lanes walks one point's channels.
#pragma once

#include "core/cuda.cuh"
#include "gauss_newton/equations_math.h"

namespace torchops {

// Up to this many parameters, a thread keeps the whole triangle in registers.
constexpr int kMostFewParameters = 8;

// The kernels for few parameters, which stage every input in shared memory, and those for any
// number, which multiply tiles of J there.
bool has_few_parameters(const Gpu& gpu, const Equations& args);
void run_few(const Gpu& gpu, const EquationsForward& args);
void run_few(const Gpu& gpu, const EquationsBackward& args);
void run_many(const Gpu& gpu, const EquationsForward& args);
void run_many(const Gpu& gpu, const EquationsBackward& args);

// Partial sums of [left | right], as square tiles on and above the diagonal.
struct PartialLayout {
  int edge;
  int tiles;
  int splits;  // blocks that share one problem's points

  TORCHOPS_INLINE int slots() const { return edge * edge * tiles; }
  TORCHOPS_INLINE int slot(int tile, int i, int j) const { return (i * edge + j) * tiles + tile; }

  static __device__ __forceinline__ int2 row_and_column(int tile) {
    const int column = static_cast<int>((sqrtf(8.0F * tile + 1.5F) - 1) / 2);
    return {tile - column * (column + 1) / 2, column};
  }
};

// Adds the partial sums, in a fixed order, into the outputs.
void add_partials(const Gpu& gpu, const EquationsForward& args, const PartialLayout& layout,
                  const void* partials);

// Enough blocks per problem to fill the GPU once, each with at least a tile of points.
inline int splits_for(const Equations& args, int resident, int tile_points) {
  return static_cast<int>(
      std::clamp<int64_t>(resident / args.batch, 1, ceil_div(args.points, tile_points)));
}

// The points that this block sums, counted over the whole batch.
struct PointRange {
  int64_t begin, end;

  __device__ PointRange(const Equations& args, int splits) {
    const int64_t problem = blockIdx.x / splits * args.points;
    const int64_t share = ceil_div(args.points, splits);
    begin = problem + min(blockIdx.x % splits * share, args.points);
    end = min(begin + share, problem + args.points);
  }
};

// The channels that one lane visits: lane, lane + lanes, ..., rotated to spread shared memory's
// banks.
struct ChannelWalk {
  int lanes;
  int lane;
  int rotation;
};

// A run of points, in shared or global memory.
template <class S, class T, int K>
struct PointRun {
  const Equations& args;
  Reader<S, T> gradient, difference;
  Input weight;

  template <class Index>
  __device__ __forceinline__ S weight_at(Index i) const {
    return weight.value == nullptr ? make_scalar<S>(1) : read_as<S>(weight, args.weight_dtype, i);
  }

  // Calls visit(index of the channel in the run, channel) for this lane's channels.
  template <int Unroll, class Visit>
  __device__ __forceinline__ void walk(int point, const ChannelWalk& by, const Visit& visit) const {
    const int channels = args.channels;
    if (args.gradient.value == nullptr) {
#pragma unroll 1
      for (int c = by.lane; c < K; c += by.lanes) {
        Channel<S, K> channel;
        TORCHOPS_UNROLL
        for (int k = 0; k < K; ++k) channel.gradient[k] = make_scalar<S>(k == c);
        channel.difference = difference[point * K + c];
        visit(point * K + c, channel);
      }
      return;
    }
    const auto read = [&](int turn, Channel<S, K>& channel) {
      const int c = turn + by.rotation;
      const int i = point * channels + (c < channels ? c : c - channels);
      gradient.load(i * K, channel.gradient);
      channel.difference = difference[i];
      return i;
    };
    int turn = by.lane;
    // Loads go first, since the visits may store where the compiler cannot tell.
#pragma unroll 1
    for (; Unroll > 1 && turn + (Unroll - 1) * by.lanes < channels; turn += Unroll * by.lanes) {
      Channel<S, K> loaded[Unroll];
      int index[Unroll];
      TORCHOPS_UNROLL
      for (int u = 0; u < Unroll; ++u) index[u] = read(turn + u * by.lanes, loaded[u]);
      TORCHOPS_UNROLL
      for (int u = 0; u < Unroll; ++u) visit(index[u], loaded[u]);
    }
#pragma unroll 1
    for (; turn < channels; turn += by.lanes) {
      Channel<S, K> channel;
      const int i = read(turn, channel);
      visit(i, channel);
    }
  }

  // The functions below are called by whole warps; lanes without a point pass `active` false.

  __device__ __forceinline__ int rows_with_weight(int point, bool active,
                                                  const ChannelWalk& by) const {
    if (!args.channel_weights) return active ? weighted_rows(args, primal(weight_at(point)), 0) : 0;
    int rows = 0;
#pragma unroll 1
    for (int c = by.lane; active && c < args.channels && rows != -1; c += by.lanes) {
      rows |= weighted_rows(args, primal(weight_at(point * args.channels + c)), c);
    }
    for (int distance = by.lanes / 2; distance > 0; distance /= 2) {
      rows |= __shfl_xor_sync(kWholeWarp, rows, distance);
    }
    return rows;
  }

  template <int Unroll>
  __device__ __forceinline__ PointSystem<S, K> reduce(int point, bool active,
                                                      const ChannelWalk& by) const {
    PointSystem<S, K> system{};
    if (active && (kIsDual<S> || args.channel_weights)) {
      walk<kIsDual<S> ? 1 : 2>(point, by, [&](int i, Channel<S, K>& channel) {
        channel.weight = weight_at(args.channel_weights ? i : point);
        channel.masked().add_to(system);
      });
    } else if constexpr (!kIsDual<S>) {
      if (active) {
        walk<Unroll>(point, by, [&](int /*i*/, Channel<S, K>& channel) {
          channel.weight = 1;
          channel.add_to(system);
        });
        if (weight.value != nullptr) system.scale(weight_at(point));
      }
    }
    sum_over_lanes(system.values, by.lanes);
    return system;
  }

  // Stores the gradients of G, d and w through the pointers that are not null, which may be this
  // run's own, and returns (M, m).
  template <int Unroll>
  __device__ __forceinline__ PointSystem<S, K> backward(int point, bool active,
                                                        const ChannelWalk& by,
                                                        const PointSystem<S, K>& adjoint,
                                                        T* grad_gradient, T* grad_difference,
                                                        void* grad_weight) const {
    PointSystem<S, K> system{};
    PartOf<S> weight_sum = 0;
    if (active) {
      const S point_weight = args.channel_weights ? S{} : weight_at(point);
      walk<Unroll>(point, by, [&](int i, Channel<S, K>& channel) {
        channel.weight = args.channel_weights ? weight_at(i) : point_weight;
        channel.masked().add_to(system);
        const Channel<S, K> grad = channel.backward(adjoint);
        if (grad_gradient != nullptr) store(grad_gradient + i * K, grad.gradient);
        if (grad_difference != nullptr) grad_difference[i] = narrow<T>(leading(grad.difference));
        weight_sum += leading(grad.weight);
        if (args.channel_weights && grad_weight != nullptr) {
          store_as(grad_weight, args.weight_dtype, i, leading(grad.weight));
        }
      });
    }
    sum_over_lanes(system.values, by.lanes);
    if (grad_weight != nullptr && !args.channel_weights) {
      __syncwarp();  // every lane has read the weight that this may overwrite
      weight_sum = sum_over_lanes(weight_sum, by.lanes);
      if (active && by.lane == 0) store_as(grad_weight, args.weight_dtype, point, weight_sum);
    }
    return system;
  }
};

}  // namespace torchops
