// Matrix products on the CPU, by a matrix that is rearranged once and then used many times.
#pragma once

#include <memory>

#include "core/matrix_product.h"

namespace torchops {

// The columns are kept in panels of this many bytes.
constexpr int kPanelBytes = 256;

template <class R>
class PackedMatrix {
 public:
  static constexpr int kPanel = kPanelBytes / sizeof(R);

  // If `rounded`, this matrix and its factors may be rounded to bfloat16 where that is faster.
  PackedMatrix(const Matrices& matrix, int64_t depth, int64_t columns, bool rounded = false);

  // result (+)= factor · this, with the same bits for any number of threads.
  void multiply(const Matrices& factor, int64_t rows, const Matrices& result,
                bool accumulate = false) const;

 private:
  struct alignas(64) Line {
    R at[kPanel];
  };

  int64_t words() const { return in_pairs_ ? ceil_div(depth_, 2) : depth_; }
  void gather(const Matrices& block, int count, R* target) const;

  bool in_pairs_;  // whether each element holds two rounded neighbours along the depth
  int64_t depth_, columns_, panels_;
  std::unique_ptr<Line[]> lines_;  // [panels, depth]
};

// A whole product on the same kernel.
void multiply_packed(const MatrixProduct& product);

}  // namespace torchops
