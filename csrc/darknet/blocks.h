// The index map of upsample and reorg, and its transpose. Each cell of a coarse grid stands for a
// stride × stride block of a fine one.
#pragma once

#include "core/access.h"
#include "core/device.h"

namespace torchops {

// The coarse tensor is [rows, width, inner] and the fine one [rows, stride, width, stride, inner].
// They are dense, 16-byte aligned and not empty.
struct Blocks {
  DType dtype;
  bool to_fine;
  int stride;
  int64_t rows, width, inner;
  // With a period, the coarse tensor has a copy of each `period` elements for every place in the
  // block. Without, one value serves the block: it is repeated, or else the block is summed.
  int64_t period;
  double scale;
  const void* source;
  void* target;
};

void run(Cpu, const Blocks& args);
void run(const Gpu& gpu, const Blocks& args);

}  // namespace torchops
