// Max pooling composed from ATen, for batched inputs of two or three spatial dimensions.
#pragma once

#include "pooling/window.h"

namespace torchops::pooling_reference {

// The maxima, which have no derivative, and their offsets.
std::pair<Tensor, Tensor> find_maxima(const Tensor& input, const Window& window);

Tensor indices(const Tensor& offsets, c10::SymIntArrayRef input_sizes, const Window& window);
Tensor gather(const Tensor& values, const Tensor& offsets, const Window& window);
Tensor scatter(const Tensor& values, const Tensor& offsets, c10::SymIntArrayRef input_sizes,
               const Window& window);
Tensor gather_ties(const Tensor& values, const Tensor& input, const Tensor& output,
                   const Tensor& offsets, const Window& window);

}  // namespace torchops::pooling_reference
