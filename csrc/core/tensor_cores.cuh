// Products of small tiles on tensor cores, also at float32's accuracy.
#pragma once

#include "core/cuda.cuh"

namespace torchops {

__device__ __forceinline__ uint32_t to_tf32(float x) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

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

// Four tiles of 8 rows by 4 words from shared memory, spread over a warp as products take them.
// Lane 8n + r names row r of tile n, which is 16-byte aligned.
__device__ __forceinline__ void load_tiles(const uint32_t* row, uint32_t (&tiles)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))
               : "memory");
}

// sums (16×8) += a (16 rows of 8 words) · b (8 columns of 8 words), spread over a warp as PTX's mma
// lays them out. A word is one TF32 number, or two 16-bit ones.
template <class T = float>
__device__ __forceinline__ void multiply_add(const uint32_t (&a)[4], const uint32_t (&b)[2],
                                             float (&sums)[4]) {
#define TORCHOPS_MMA(shape, type)                                  \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, Half>) {
    TORCHOPS_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    TORCHOPS_MMA("m16n8k16", "bf16");
  } else {
    TORCHOPS_MMA("m16n8k8", "tf32");
  }
#undef TORCHOPS_MMA
}

// Tensor cores truncate as they add, so long sums are kept outside them. An infinity gives NaN.
__device__ __forceinline__ void multiply_add(const SplitFloats<4>& a, const SplitFloats<2>& b,
                                             float (&sums)[4]) {
  float product[4] = {};
  multiply_add(a.low, b.high, product);
  multiply_add(a.high, b.low, product);
  multiply_add(a.high, b.high, product);
  TORCHOPS_UNROLL
  for (int i = 0; i < 4; ++i) sums[i] += product[i];
}

// A short sum of such products. Its three parts need not wait for each other, and the corrections,
// which an infinity turns to NaN, are left out then.
struct SplitSums {
  float parts[3][4] = {};

  __device__ __forceinline__ void add_high(const SplitFloats<4>& a, const SplitFloats<2>& b) {
    multiply_add(a.high, b.high, parts[0]);
  }

  __device__ __forceinline__ void add(const SplitFloats<4>& a, const SplitFloats<2>& b) {
    add_high(a, b);
    multiply_add(a.low, b.high, parts[1]);
    multiply_add(a.high, b.low, parts[2]);
  }

  __device__ __forceinline__ float operator[](int i) const {
    return parts[0][i] + (isfinite(parts[0][i]) ? parts[1][i] + parts[2][i] : 0);
  }
};

// sums += a·b in float64, for 8×4 and 4×8 factors. Lane 4r + k holds a[r][k] and b[k][r], and
// sums[r][2k] and sums[r][2k + 1].
__device__ __forceinline__ void multiply_add(double a, double b, double (&sums)[2]) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+d"(sums[0]), "+d"(sums[1])
               : "d"(a), "d"(b));
}

}  // namespace torchops
