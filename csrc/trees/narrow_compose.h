// tensor_compose of 16-bit values on a GPU, where no backward follows. Tensor cores multiply them
// exactly, so the whole of it is one launch at float32's accuracy.
#pragma once

#include "core/access.h"
#include "core/device.h"

namespace torchops {

// Not empty. The parameters and the output are dense, and 16-byte aligned but for the bias.
struct NarrowCompose {
  static constexpr int kMostUnits = 128;  // that fit the shared memory of every GPU

  DType dtype, bias_dtype;
  int64_t rows;
  int size;
  StridedMatrix left, right;
  const void* tensor;
  const void* weight;
  const void* bias;  // may be null
  void* output;
};

void run(const Gpu& gpu, const NarrowCompose& args);

}  // namespace torchops
