// A copy from any strides to a dense tensor on a GPU. ATen's own moves one element at a time.
#pragma once

#include "core/device.h"

namespace torchops {

// The dimensions are in the target's order, from the fastest. Both tensors span fewer than 2^30
// elements, and are not empty.
struct StridedCopy {
  static constexpr int kMostDims = 5;

  int element_bytes;  // 2, 4 or 8
  int count, dims;
  int sizes[kMostDims], strides[kMostDims];
  const void* source;
  void* target;  // 16-byte aligned
};

void run(const Gpu& gpu, const StridedCopy& args);

}  // namespace torchops
