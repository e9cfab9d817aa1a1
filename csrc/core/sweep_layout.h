// Lays tensors of one shape and any strides out as the rows and columns of a sweep.
#pragma once

#include "core/sweep.h"
#include "core/tensors.h"

namespace torchops {

// What the parameters, or the parts of a tensor, run along.
enum class Channels : uint8_t {
  none,
  padded,          // none, but an input with fewer channels than the first is padded with zeros
  last,            // the last dimension
  second,          // dimension 1, of any memory format
  of_each_sample,  // [B, C, 1, 1]
  pixels,          // [B, 1, H, W]
};

// The sweep over tensors of `sizes` that are dense in `format`, with no operands yet.
Sweep sweep_over(at::IntArrayRef sizes, at::MemoryFormat format, Channels channels, DType dtype);

// The sweep over planar images with a parameter for each plane is one long row, which a GPU reads
// well only in packs. Where the inputs allow none, each plane becomes a group with its own rows.
void give_planes_rows(Sweep& sweep, c10::ArrayRef<Tensor> inputs);

// Whether a GPU would read a few large planar images by single elements, a few to each thread.
bool has_few_odd_rows(const Sweep& sweep);

// If a GPU's sweep is one long row that fills no whole packs, this takes its last few channels off,
// so that it does, and returns their sweep.
std::optional<Sweep> take_odd_channels(Sweep& sweep);

// How a sweep reads a tensor where it lies.
struct Placement {
  int64_t pitch;
  Spacing spacing;
};

// For rows of `columns` elements in the order of `format`. Empty if a copy is needed or quicker.
std::optional<Placement> placement_of(const Tensor& tensor, at::MemoryFormat format,
                                      int64_t columns);

// Makes `tensor` the sweep's input n, through a copy in `format` if need be.
void place_input(Sweep& sweep, size_t n, const Tensor& tensor, at::MemoryFormat format,
                 Inputs& held);

// The sweep of a flat map. The outputs are dense tensors of one layout. If that is a memory format,
// they may be narrowed in one dimension. One of them is present and not empty.
Sweep flat_sweep(c10::ArrayRef<Tensor> inputs, c10::ArrayRef<Tensor> outputs, Inputs& held);

}  // namespace torchops
