// The kernels of equation_construction, for one right-hand side.
#pragma once

#include "core/access.h"
#include "core/device.h"

namespace torchops {

constexpr int kMostCoordinates = 4;
constexpr int kMostParameters = 500;

// Dense, 16-byte aligned and not empty.
struct Equations {
  DType dtype;
  DType weight_dtype;
  bool dual;
  bool channel_weights;
  int64_t batch;     // B
  int64_t points;    // N
  int channels;      // C
  int coordinates;   // K
  int parameters;    // P
  Input jacobian;    // [B, N, K, P]
  Input gradient;    // [B, N, C, K], or null for the identity
  Input difference;  // [B, N, C]
  Input weight;      // [B, N], [B, N, C] or null

  TORCHOPS_INLINE int weights_per_point() const { return channel_weights ? channels : 1; }
};

// The outputs and their gradients are float32 or float64.
struct EquationsForward : Equations {
  void* left;   // [B, P, P]
  void* right;  // [B, P]
};

// Any of the pointers may be null.
struct EquationsBackward : Equations {
  const void* grad_left;
  const void* grad_right;
  void* grad_jacobian;
  void* grad_gradient;
  void* grad_difference;
  void* grad_weight;
};

void run(Cpu, const EquationsForward& args);
void run(Cpu, const EquationsBackward& args);
void run(const Gpu& gpu, const EquationsForward& args);
void run(const Gpu& gpu, const EquationsBackward& args);

}  // namespace torchops
