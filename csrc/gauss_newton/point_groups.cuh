// The launch shape of warp and sample_with_gradient: a group of lanes shares a point's channels.
#pragma once

#include "core/cuda.cuh"

namespace torchops {

constexpr int kPointThreads = 128;
constexpr int kChannelPack = 4;

struct PointGroups {
  int64_t count;  // over the whole batch
  int64_t points;
  Divisor by_points;
  int lanes;
  int lane_bits;

  PointGroups(int64_t batch, int64_t points, int64_t packs)
      : count(batch * points),
        points(points),
        by_points(std::min<int64_t>(points, INT_MAX)),
        lanes(power_of_two_for(packs <= 3 ? 1 : packs)),
        lane_bits(__builtin_ctz(lanes)) {}

  Grid grid() const { return {ceil_div(count * lanes, kPointThreads), kPointThreads}; }

  __device__ __forceinline__ int64_t point() const { return global_thread() >> lane_bits; }
  __device__ __forceinline__ int lane() const { return threadIdx.x & (lanes - 1); }
  __device__ __forceinline__ int64_t problem() const {
    return count <= INT_MAX ? by_points.quotient(static_cast<int>(point())) : point() / points;
  }
};

// Calls body(S{}, T{}, Int<channels per access>{}).
template <class Body>
void with_packed_types(DType dtype, bool dual, bool packed, const Body& body) {
  with_types(dtype, dual, [&](auto scalar, auto type) {
    if constexpr (!std::is_same_v<decltype(type), double>) {
      if (packed) return body(scalar, type, Int<kChannelPack>{});
    }
    body(scalar, type, Int<1>{});
  });
}

}  // namespace torchops
