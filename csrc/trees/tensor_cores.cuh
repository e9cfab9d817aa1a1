// Products of float32 tiles on tensor cores, at float32's accuracy.
#pragma once

#include "core/cuda.cuh"

namespace torchops {

// Each number as the sum of two TF32 numbers. The hardware ignores the low bits of the second.
template <int N>
struct SplitFloats {
  uint32_t high[N], low[N];

  SplitFloats() = default;
  __device__ __forceinline__ explicit SplitFloats(const float (&values)[N]) {
    TORCHOPS_UNROLL
    for (int i = 0; i < N; ++i) {
      high[i] = __float_as_uint(values[i]) & 0xffffe000U;
      low[i] = __float_as_uint(values[i] - __uint_as_float(high[i]));
    }
  }
};

// sums (16×8) += a (16×8) · b (8×8), spread over a warp as PTX's mma.m16n8k8 lays them out.
__device__ __forceinline__ void multiply_add(const uint32_t (&a)[4], const uint32_t (&b)[2],
                                             float (&sums)[4]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Tensor cores truncate as they add, so the running sums are kept outside them.
__device__ __forceinline__ void multiply_add(const SplitFloats<4>& a, const SplitFloats<2>& b,
                                             float (&sums)[4]) {
  float product[4] = {};
  multiply_add(a.low, b.high, product);
  multiply_add(a.high, b.low, product);
  multiply_add(a.high, b.high, product);
  TORCHOPS_UNROLL
  for (int i = 0; i < 4; ++i) sums[i] += product[i];
}

}  // namespace torchops
