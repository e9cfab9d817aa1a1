// The kernel of solve_damped. One routine serves the forward pass and both backward passes.
#pragma once

#include "core/access.h"
#include "core/device.h"

namespace torchops {

constexpr double kLeastDiagonal = 1e-6;

// Dense and not empty. The outputs may be null; gradients are computed if there is a `grad_step`.
struct Solve {
  DType dtype;
  DType damping_dtype;
  bool dual;
  int64_t batch;
  int parameters, sides;
  double tolerance;  // the smallest pivot, relative to its diagonal entry
  double largest;    // the largest finite step
  Input left;        // [B, P, P]
  Input right;       // [B, P, R]
  Input damping;     // [B, P], or null for `constant_damping`
  double constant_damping;
  const void* grad_step;
  void* step;
  bool* ok;
  void* grad_left;
  void* grad_right;
  void* grad_damping;

  // The columns of the augmented matrix [damped left | right | grad_step].
  TORCHOPS_INLINE int columns() const {
    return parameters + (grad_step == nullptr ? 1 : 2) * sides;
  }

  // Scalars of workspace: that matrix from the diagonal on, and then the smallest pivots.
  TORCHOPS_INLINE int workspace() const {
    return parameters * (columns() + 1) - parameters * (parameters - 1) / 2;
  }
};

void run(Cpu, const Solve& args);
void run(const Gpu& gpu, const Solve& args);

}  // namespace torchops
