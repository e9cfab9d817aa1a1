#include "trees/blas.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

namespace torchops {

void multiply_matrices(const MatrixProduct& product) {
  const at::TensorOptions options(product.dtype == DType::float64 ? at::kDouble : at::kFloat);
  const auto matrix = [&](const void* data, int64_t rows, int64_t columns, bool transposed) {
    return at::from_blob(const_cast<void*>(data), {rows, columns},
                         {transposed ? 1 : columns, transposed ? rows : 1}, options);
  };
  matrix(product.c, product.rows, product.columns, false)
      .addmm_(matrix(product.a, product.rows, product.depth, false),
              matrix(product.b, product.depth, product.columns, product.transposed),
              product.accumulate ? 1 : 0);
}

}  // namespace torchops
