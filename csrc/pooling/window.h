// The settings of a pooling window, checked, and the shapes that follow from them.
#pragma once

#include "core/checks.h"
#include "pooling/pool.h"

namespace torchops {

using Ints = c10::SmallVector<int64_t, 13>;  // room for a packed window

class Window {
 public:
  // From a user's arguments, each of one value or of one per dimension.
  Window(const Checks& check, int dimensions, const Ints& kernel_size, const Ints& stride,
         const Ints& padding, const Ints& dilation, bool ceil_mode);

  // From `packed()`, the form that the internal operators take.
  Window(const Checks& check, const Ints& packed);
  Ints packed() const;

  int dimensions() const { return static_cast<int>(axes_.size()); }
  const PoolAxis<int64_t>& axis(int i) const { return axes_[i]; }
  int64_t cells() const;
  at::ScalarType offset_type() const { return cells() <= kMostByteCells ? at::kByte : at::kInt; }

  // The same window over one more dimension, in front, of size 1.
  Window raised() const;

  // Refuses an input that leaves a window without a cell.
  c10::SymDimVector output_sizes(c10::SymIntArrayRef input_sizes) const;

  Pool describe(DType dtype, at::IntArrayRef input_sizes, at::IntArrayRef output_sizes,
                bool channels_last) const;

 private:
  void add_axis(int64_t kernel, int64_t stride, int64_t padding, int64_t dilation);

  Checks check_;
  c10::SmallVector<PoolAxis<int64_t>, 3> axes_;
  bool ceil_mode_ = false;
};

}  // namespace torchops
