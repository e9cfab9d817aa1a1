// A tile of points in shared memory. It is one contiguous run of each input, so it moves in whole
// 16-byte pieces for any C, K, P and type. A backward pass overwrites it with its gradients.
#pragma once

#include "core/span.cuh"
#include "gauss_newton/equations_math.h"

namespace torchops {

enum Operand { kJacobian, kGradient, kDifference, kWeight, kOperands };

struct StageLayout {
  int points;
  int lanes;  // threads that share one point's channels
  int lane_bits;
  int point_bytes[kOperands];
  int offsets[kOperands];
  int part_bytes;  // of the values; tangents follow them

  static int bytes_per_point(const Equations& args, int operand) {
    const int element = size_of(args.dtype);
    if (operand == kJacobian) return element * args.coordinates * args.parameters;
    if (operand == kDifference) return element * args.channels;
    if (operand == kGradient)
      return args.gradient.value ? element * args.channels * args.coordinates : 0;
    return args.weight.value ? size_of(args.weight_dtype) * args.weights_per_point() : 0;
  }

  static int bytes_per_point(const Equations& args) {
    int bytes = 0;
    for (int i = 0; i < kOperands; ++i) bytes += bytes_per_point(args, i);
    return bytes;
  }

  StageLayout(const Equations& args, int points, int lanes)
      : points(points), lanes(lanes), lane_bits(__builtin_ctz(lanes)), part_bytes(0) {
    for (int i = 0; i < kOperands; ++i) {
      point_bytes[i] = bytes_per_point(args, i);
      offsets[i] = part_bytes;
      part_bytes += span_bytes(points * point_bytes[i]);
    }
  }
};

// `Plain` promises that there is a G and that the channels share their weight, which spares the
// common case all tests for the others.
template <class S, class T, int K, bool Plain>
class Stage {
 public:
  using R = PartOf<S>;
  static constexpr int kAllRows = (1 << K) - 1;

  // Points [first, first + count) of the whole batch, at `buffer`.
  __device__ __forceinline__ Stage(const Equations& args, const StageLayout& layout, char* buffer,
                                   int64_t first, int count)
      : args_(args),
        layout_(layout),
        buffer_(buffer),
        first_(first),
        count_(count),
        lane_(threadIdx.x & (layout.lanes - 1)) {}

  template <int Threads>
  __device__ __forceinline__ void start_fetch() const {
    TORCHOPS_UNROLL
    for (int i = 0; i < kOperands; ++i) {
      const int bytes = layout_.point_bytes[i];
      char* target = buffer_ + layout_.offsets[i];
      fetch_span<Threads>(target, source(i).value, first_ * bytes, count_ * bytes);
      if (kIsDual<S> && source(i).tangent != nullptr) {
        fetch_span<Threads>(target + layout_.part_bytes, source(i).tangent, first_ * bytes,
                            count_ * bytes);
      }
    }
  }

  template <int Threads>
  __device__ __forceinline__ void store_gradients(const EquationsBackward& args) const {
    void* targets[] = {args.grad_jacobian, args.grad_gradient, args.grad_difference,
                       args.grad_weight};
    TORCHOPS_UNROLL
    for (int i = 0; i < kOperands; ++i) {
      if (targets[i] == nullptr) continue;
      const int bytes = layout_.point_bytes[i];
      store_span<Threads>(buffer_ + layout_.offsets[i], targets[i], first_ * bytes, count_ * bytes);
    }
  }

  __device__ __forceinline__ T* data(int operand, int part = 0) const {
    const int lead = static_cast<int>(first_) * layout_.point_bytes[operand] & (kPackBytes - 1);
    return reinterpret_cast<T*>(buffer_ + part * layout_.part_bytes + layout_.offsets[operand] +
                                lead);
  }

  __device__ __forceinline__ Reader<S, T> reader(int operand) const {
    return {data(operand),
            kIsDual<S> && source(operand).tangent != nullptr ? data(operand, 1) : nullptr};
  }

  __device__ __forceinline__ bool leads() const { return lane_ == 0; }
  __device__ __forceinline__ int lane() const { return lane_; }

  struct Point {
    int index;
    bool active;  // lanes without a point still take part in their warp's sums
    S weight;     // unless the channels have their own
    int weighted_rows;
  };

  // Calls visit(point) with whole warps, a group of lanes to each point.
  template <int Threads, class Visit>
  __device__ __forceinline__ void for_each_point(const Visit& visit) const {
    const int warp_start = threadIdx.x / kWarp * kWarp >> layout_.lane_bits;
#pragma unroll 1
    for (int base = 0; base + warp_start < count_; base += Threads >> layout_.lane_bits) {
      const int index = base + (threadIdx.x >> layout_.lane_bits);
      Point point{min(index, count_ - 1), index < count_, make_scalar<S>(1), kAllRows};
      if (channel_weights()) {
        point.weighted_rows = scan_weights(point);
      } else if (args_.weight.value != nullptr) {
        point.weight = point.active ? weight_at(point.index) : S{};
        point.weighted_rows = primal(point.weight) != 0 ? kAllRows : 0;
      }
      visit(point);
    }
  }

  // (M, m), which is meaningless for a point without weight.
  __device__ __forceinline__ PointSystem<S, K> reduce(const Point& point) const {
    PointSystem<S, K> system{};
    if (kIsDual<S> || channel_weights()) {
      walk<kIsDual<S> ? 1 : 2>(
          point, [&](int /*i*/, const Channel<S, K>& channel) { channel.masked().add_to(system); });
    } else {
      walk<4>(point, [&](int /*i*/, const Channel<S, K>& channel) { channel.add_to(system); });
    }
    sum_over_lanes(system.values, layout_.lanes);
    return system;
  }

  // Replaces G, d and w by their gradients, and returns (M, m).
  __device__ __forceinline__ PointSystem<S, K> backward(const Point& point,
                                                        const PointSystem<S, K>& adjoint,
                                                        bool weight_gradient) const {
    PointSystem<S, K> system{};
    R weight_sum = 0;
    __syncwarp();  // every lane has read the weights
    walk<kIsDual<S> ? 1 : 2>(point, [&](int i, const Channel<S, K>& channel) {
      channel.masked().add_to(system);
      const Channel<S, K> grad = channel.backward(adjoint);
      if (!identity()) store(data(kGradient) + i * K, grad.gradient);
      data(kDifference)[i] = narrow<T>(leading(grad.difference));
      weight_sum += leading(grad.weight);
      if (channel_weights() && weight_gradient)
        store_as(data(kWeight), args_.weight_dtype, i, leading(grad.weight));
    });
    sum_over_lanes(system.values, layout_.lanes);
    if (weight_gradient && !channel_weights()) {
      weight_sum = sum_over_lanes(weight_sum, layout_.lanes);
      if (point.active && leads())
        store_as(data(kWeight), args_.weight_dtype, point.index, weight_sum);
    }
    return system;
  }

 private:
  __device__ __forceinline__ bool identity() const {
    return !Plain && args_.gradient.value == nullptr;
  }
  __device__ __forceinline__ bool channel_weights() const {
    return !Plain && args_.channel_weights;
  }

  __device__ __forceinline__ const Input& source(int operand) const {
    return operand == kJacobian     ? args_.jacobian
           : operand == kGradient   ? args_.gradient
           : operand == kDifference ? args_.difference
                                    : args_.weight;
  }

  __device__ __forceinline__ S weight_at(int i) const {
    const Reader<S, T> weights = reader(kWeight);
    if (args_.weight_dtype == kDTypeOf<T>) return weights[i];
    if (args_.weight_dtype == DType::boolean)
      return make_scalar<S>(reinterpret_cast<const uint8_t*>(weights.value)[i] != 0);
    return Reader<S, R>(Input{weights.value, weights.tangent})[i];
  }

  __device__ __forceinline__ int scan_weights(const Point& point) const {
    int rows = 0;
#pragma unroll 1
    for (int c = lane_; point.active && c < args_.channels && rows != -1; c += layout_.lanes) {
      rows |= weighted_rows(args_, primal(weight_at(point.index * args_.channels + c)), c);
    }
    for (int distance = layout_.lanes / 2; distance > 0; distance /= 2)
      rows |= __shfl_xor_sync(kWholeWarp, rows, distance);
    return rows & kAllRows;
  }

  // Calls visit(index of the channel in the tile, channel) for this lane's channels.
  template <int Unroll, class Visit>
  __device__ __forceinline__ void walk(const Point& point, const Visit& visit) const {
    if (!point.active) return;
    const int channels = args_.channels;
    const int lanes = layout_.lanes;
    const int start = point.index * channels;
    const auto read = [&](int i) {
      Channel<S, K> channel;
      if (identity()) {
        TORCHOPS_UNROLL
        for (int k = 0; k < K; ++k) channel.gradient[k] = make_scalar<S>(k == i - start);
      } else {
        reader(kGradient).load(i * K, channel.gradient);
      }
      channel.difference = reader(kDifference)[i];
      channel.weight = channel_weights() ? weight_at(i) : point.weight;
      return channel;
    };
    if (channels == 1) {
      if (leads()) visit(start, read(start));
      return;
    }
    // Groups start at different channels where their points would share banks.
    const int warp_lane = threadIdx.x % kWarp;
    int c = channels % 8 != 0   ? lane_
            : channels >= kWarp ? warp_lane
                                : lane_ + ((warp_lane - lane_) & 7);
    const auto next = [&] {
      const int i = start + (c < channels ? c : c - channels);
      c += lanes;
      return i;
    };
    int remaining = (channels - lane_ + lanes - 1) >> layout_.lane_bits;
    // Loads go first, since the visits may store where the compiler cannot tell.
#pragma unroll 1
    for (; Unroll > 1 && remaining >= Unroll; remaining -= Unroll) {
      Channel<S, K> loaded[Unroll];
      int index[Unroll];
      TORCHOPS_UNROLL
      for (int u = 0; u < Unroll; ++u) loaded[u] = read(index[u] = next());
      TORCHOPS_UNROLL
      for (int u = 0; u < Unroll; ++u) visit(index[u], loaded[u]);
    }
#pragma unroll 1
    for (; remaining > 0; --remaining) {
      const int i = next();
      visit(i, read(i));
    }
  }

  const Equations& args_;
  const StageLayout& layout_;
  char* buffer_;
  int64_t first_;
  int count_;
  int lane_;
};

// Calls body(Int<K>{}, plain). Only images' K = 2 has a plain instance.
template <class Body>
void with_coordinates(const Equations& args, const Body& body) {
  if (args.coordinates == 2 && args.gradient.value != nullptr && !args.channel_weights)
    return body(Int<2>{}, std::true_type{});
  with_bound<1, 2, 3, kMostCoordinates>(args.coordinates,
                                        [&](auto k) { body(k, std::false_type{}); });
}

}  // namespace torchops
