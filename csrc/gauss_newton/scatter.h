// Where the kernels of warp and sample_with_gradient add the gradients of the rows that they read.
#pragma once

#include "core/access.h"

namespace torchops {

// Rows of reals. Normally `sums` is the zeroed gradient. For a repeatable result on a GPU it has
// instead a zeroed row for each tap, and `rows` records where that belongs.
struct Scatter {
  void* sums = nullptr;
  int64_t* rows = nullptr;
  // If not zero, `sums` is planar images of this many rows each, and terms come one at a time.
  int64_t plane = 0;

#ifdef __CUDACC__
  template <bool Repeatable, class R, int V>
  __device__ __forceinline__ void add(int64_t tap, int64_t image_start, int64_t within,
                                      int64_t channels, int64_t c, const R (&terms)[V]) const {
    const int64_t row = image_start + within;
    if constexpr (Repeatable) {
      if (c == 0) rows[tap] = row;
      return store(static_cast<R*>(sums) + tap * channels + c, terms);
    }
    const bool planar = V == 1 && plane != 0;
    R* target = static_cast<R*>(sums) +
                (planar ? image_start * channels + c * plane + within : row * channels + c);

#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
    if constexpr (std::is_same_v<R, float> && V == 4) {
      atomicAdd(reinterpret_cast<float4*>(target),
                make_float4(terms[0], terms[1], terms[2], terms[3]));
      return;
    }
#endif
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) atomicAdd(target + v, terms[v]);
  }
#endif
};

}  // namespace torchops
