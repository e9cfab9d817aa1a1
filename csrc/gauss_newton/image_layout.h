// Images with each pixel's channels together, which is how the kernels read and scatter them.
#pragma once

#include "core/tensors.h"

namespace torchops {

inline void check_image(const Checks& check, const char* name, const Tensor& image) {
  constexpr int64_t kLongestSide = 1 << 24;  // beyond it, float32 cannot name every pixel
  check.image(name, image);
  for (const int side : {2, 3}) {
    check.that(image.sym_size(side) >= 1 && image.sym_size(side) <= kLongestSide, "expected ", name,
               " whose height and width are from 1 to ", kLongestSide, ", but got ",
               image.sym_sizes());
  }
  check.that(image.sym_size(2) * image.sym_size(3) <= std::numeric_limits<int32_t>::max(),
             "expected ", name, " of fewer than 2^31 pixels per image, but got ",
             image.sym_sizes());
}

// The gradient of `image` in its format, from one that is [B·H·W, C].
inline Tensor shaped_like(const Tensor& image, const Tensor& by_pixel) {
  if (!by_pixel.defined()) return by_pixel;
  const Tensor pixels = by_pixel.view({image.size(0), image.size(2), image.size(3), image.size(1)});
  const at::MemoryFormat format = image.suggest_memory_format();
  return image.size(1) == 1 ? by_pixel.view(image.sizes())
                            : dense_in(pixels.permute({0, 3, 1, 2}), format);
}

}  // namespace torchops
