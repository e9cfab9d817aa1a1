// A matrix product on the CPU, for kernels that see no PyTorch header.
#pragma once

#include "core/scalar.h"

namespace torchops {

// c (+)= a·b, of dense reals. A transposed b is stored as [columns, depth].
struct MatrixProduct {
  DType dtype;
  int64_t rows, columns, depth;
  const void* a;
  const void* b;
  bool transposed;
  void* c;
  bool accumulate;
};

void multiply_matrices(const MatrixProduct& product);

}  // namespace torchops
