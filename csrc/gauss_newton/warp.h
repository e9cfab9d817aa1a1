// The kernels of warp.
#pragma once

#include "core/device.h"
#include "gauss_newton/scatter.h"

namespace torchops {

// Dense, 16-byte aligned and not empty.
struct Warp {
  DType dtype;
  DType weight_dtype;
  bool dual;
  bool wide_index;
  int64_t batch, rows, channels, points, taps;
  Input input;        // [B, M, C]
  const void* index;  // [B, N, T]
  Input weight;       // [B, N, T]
  // An input without a tangent may have gaps, and need not be aligned then; but not in a GPU's
  // backward.
  int64_t input_strides[3];
  bool has_gaps;

  TORCHOPS_INLINE int64_t index_at(int64_t tap) const {
    return wide_index ? static_cast<const int64_t*>(index)[tap]
                      : static_cast<const int32_t*>(index)[tap];
  }
};

struct WarpForward : Warp {
  void* output;  // [B, N, C]
};

struct WarpBackward : Warp {
  const void* grad_output;
  Scatter grad_input;
  void* grad_weight;
};

void run(Cpu, const WarpForward& args);
void run(Cpu, const WarpBackward& args);
void run(const Gpu& gpu, const WarpForward& args);
void run(const Gpu& gpu, const WarpBackward& args);

}  // namespace torchops
