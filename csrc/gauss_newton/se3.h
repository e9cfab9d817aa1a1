// The kernel of se3_exp. One routine serves the forward pass and both backward passes.
#pragma once

#include "core/access.h"
#include "core/device.h"

namespace torchops {

// Below this squared angle the closed forms cancel, and this many terms of their series are exact
// in float64, with their first few derivatives.
constexpr double kSeriesLimit = 1;
constexpr int kSeriesTerms = 12;

constexpr double inverse_factorial(int n) { return n <= 1 ? 1 : inverse_factorial(n - 1) / n; }

// Dense. The outputs may be null.
struct Se3Exp {
  DType dtype;
  bool dual;
  int64_t count;
  Input twist;            // [count, 6]
  const void* grad_pose;  // [count, 4, 4]
  void* pose;
  void* grad_twist;
};

void run(Cpu, const Se3Exp& args);
void run(const Gpu& gpu, const Se3Exp& args);

}  // namespace torchops
