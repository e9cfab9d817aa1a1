// A whole step of LSTMCell in one launch, for steps so small that calling cuBLAS takes longer.
#pragma once

#include "core/access.h"
#include "core/device.h"

namespace torchops {

// The results are dense, and not empty.
struct SmallCell {
  DType dtype;
  int64_t rows;
  int features, units;
  StridedMatrix input, hidden, cell, weight_ih, weight_hh;
  StridedMatrix bias_ih, bias_hh;  // single rows, which may be null
  double forget_bias;
  void* next_cell;
  void* next_hidden;
  void* gates;  // without bias_hh

  static bool suits(int64_t rows, int64_t features, int64_t units) {
    // Very shallow products leave cuBLAS's tiles almost empty, however many rows they have.
    constexpr int64_t kShallow = 32, kDeepest = 2048, kMostProducts = 1 << 24;
    const int64_t depth = features + units;
    return rows > 0 && units > 0 && depth <= kDeepest &&
           (depth <= kShallow || round_up(rows, 4) * 4 * units * depth <= kMostProducts);
  }
};

void run(const Gpu& gpu, const SmallCell& args);

}  // namespace torchops
