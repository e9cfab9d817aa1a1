// The factors of a large LSTMCell step as one product: [input, hidden, 1] and [W_ih, W_hh, bias].
#pragma once

#include "core/access.h"
#include "core/device.h"

namespace torchops {

// Sets blocks of columns side by side, and fills whole packs with zeros. The target is dense, and
// has fewer than 2^31 elements.
struct JoinedFactors {
  // Null data reads as zeros.
  struct Block : StridedMatrix {
    int columns;
  };

  DType dtype;
  int64_t rows;
  int columns;
  Block blocks[3];
  bool ends_in_one;  // whether the last block, which is one absent column, is of ones
  void* target;
};

void run(const Gpu& gpu, const JoinedFactors& args);

}  // namespace torchops
