// The kernels of sample_with_gradient.
#pragma once

#include "core/device.h"
#include "gauss_newton/scatter.h"

namespace torchops {

// The pixels that one point reads: a 4×4 patch without its corners.
constexpr int kSampleTaps = 12;

// Dense, 16-byte aligned and not empty. Points and their gradients are reals.
struct Sample {
  DType dtype;
  bool dual;
  bool channels_last;
  int64_t batch, channels, points;
  int height, width;
  Input features;     // [B, C, H, W]
  Input coordinates;  // [B, N, 2]

  TORCHOPS_INLINE int64_t pixels() const { return int64_t{height} * width; }
  TORCHOPS_INLINE int64_t pixel_stride() const { return channels_last ? channels : 1; }
  TORCHOPS_INLINE int64_t channel_stride() const { return channels_last ? 1 : pixels(); }
};

struct SampleForward : Sample {
  void* values;    // [B, N, C]
  void* gradient;  // [B, N, C, 2]
  bool* valid;     // [B, N]
};

// The outputs may be null.
struct SampleBackward : Sample {
  const void* grad_values;
  const void* grad_gradient;
  Scatter grad_features;  // [B·H·W, C]
  void* grad_coordinates;
};

void run(Cpu, const SampleForward& args);
void run(Cpu, const SampleBackward& args);
void run(const Gpu& gpu, const SampleForward& args);
void run(const Gpu& gpu, const SampleBackward& args);

}  // namespace torchops
