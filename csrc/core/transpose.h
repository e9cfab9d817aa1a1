// [batch, rows, columns] to [batch, columns, rows]: the change between an image's two layouts.
#pragma once

#include "core/device.h"

namespace torchops {

struct Transpose {
  int element_bytes;  // 2, 4 or 8
  int64_t batch, rows, columns;
  const void* source;
  void* target;                            // 16-byte aligned
  int64_t source_stride = rows * columns;  // between matrices
};

void run(Cpu, const Transpose& args);
void run(const Gpu& gpu, const Transpose& args);

}  // namespace torchops
