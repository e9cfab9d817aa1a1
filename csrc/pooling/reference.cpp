#include "pooling/reference.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/max_pool1d_with_indices.h>
#include <ATen/ops/max_pool2d_with_indices.h>
#include <ATen/ops/max_pool3d_with_indices.h>
#include <ATen/ops/where.h>

namespace torchops::pooling_reference {
namespace {

// Pads so that the windows fit exactly, with no padding of their own.
Tensor padded(const Tensor& input, const Window& window, double value) {
  const c10::SymDimVector sizes = window.output_sizes(input.sym_sizes());
  c10::SymDimVector amounts;
  for (int i = window.dimensions() - 1; i >= 0; --i) {
    const auto& axis = window.axis(i);
    amounts.emplace_back(axis.padding);
    amounts.push_back((sizes[2 + i] - 1) * axis.stride + (axis.extent() - axis.padding) -
                      input.sym_size(2 + i));
  }
  return at::constant_pad_nd_symint(input, amounts, value);
}

// Where each window starts along axis i, in the padded input, shaped to broadcast over `output`.
Tensor starts(const Tensor& output, const Window& window, int i) {
  Tensor result = at::arange(output.sym_size(2 + i), output.options().dtype(at::kLong))
                      .mul(window.axis(i).stride);
  for (int later = i + 1; later < window.dimensions(); ++later) result = result.unsqueeze(-1);
  return result;
}

}  // namespace

std::pair<Tensor, Tensor> find_maxima(const Tensor& input, const Window& window) {
  const double lowest = -std::numeric_limits<double>::infinity();
  if (input.sym_size(1) == 0) {  // which ATen's pooling refuses
    const Tensor nothing = input.detach().new_zeros_symint(window.output_sizes(input.sym_sizes()));
    return {nothing, nothing.to(window.offset_type())};
  }
  const Tensor plane = padded(input.detach(), window, lowest);
  Ints kernel;
  Ints stride;
  Ints dilation;
  for (int i = 0; i < window.dimensions(); ++i) {
    kernel.push_back(window.axis(i).kernel);
    stride.push_back(window.axis(i).stride);
    dilation.push_back(window.axis(i).dilation);
  }
  auto [output, index] =
      window.dimensions() == 1   ? at::max_pool1d_with_indices(plane, kernel, stride, 0, dilation)
      : window.dimensions() == 2 ? at::max_pool2d_with_indices(plane, kernel, stride, 0, dilation)
                                 : at::max_pool3d_with_indices(plane, kernel, stride, 0, dilation);
  Tensor offsets;
  int64_t cells = 1;
  for (int i = window.dimensions() - 1; i >= 0; --i) {
    const auto& axis = window.axis(i);
    const Tensor start = starts(output, window, i);
    const Tensor found = index.remainder(plane.sym_size(2 + i)).sub(start);
    // A window of −inf may have chosen its padding, and gets its first cell instead.
    const Tensor first = start.neg().add(axis.padding).clamp_min(0).add(axis.dilation - 1);
    const Tensor tap =
        at::where(output.eq(lowest), first, found).floor_divide(axis.dilation).mul(cells);
    offsets = offsets.defined() ? offsets.add(tap) : tap;
    index = index.floor_divide(plane.sym_size(2 + i));
    cells *= axis.kernel;
  }
  return {output, offsets.to(window.offset_type())};
}

Tensor indices(const Tensor& offsets, c10::SymIntArrayRef input_sizes, const Window& window) {
  Tensor rest = offsets.to(at::kLong);
  Tensor index;
  SymInt unit = 1;
  for (int i = window.dimensions() - 1; i >= 0; --i) {
    const auto& axis = window.axis(i);
    const Tensor cell = rest.remainder(axis.kernel)
                            .mul(axis.dilation)
                            .add(starts(offsets, window, i).sub(axis.padding))
                            .mul(unit);
    index = index.defined() ? index.add(cell) : cell;
    rest = rest.floor_divide(axis.kernel);
    unit *= input_sizes[2 + i];
  }
  return index;
}

Tensor gather(const Tensor& values, const Tensor& offsets, const Window& window) {
  const Tensor index = indices(offsets, values.sym_sizes(), window);
  return values.flatten(2).gather(2, index.flatten(2)).reshape_symint(index.sym_sizes());
}

Tensor scatter(const Tensor& values, const Tensor& offsets, c10::SymIntArrayRef input_sizes,
               const Window& window) {
  return values.new_zeros_symint(input_sizes)
      .flatten(2)
      .scatter_add(2, indices(offsets, input_sizes, window).flatten(2), values.flatten(2))
      .reshape_symint(input_sizes);
}

Tensor gather_ties(const Tensor& values, const Tensor& input, const Tensor& output,
                   const Tensor& offsets, const Window& window) {
  // NaN equals nothing, so the padding is never selected.
  const Tensor cells = padded(input.detach(), window, std::numeric_limits<double>::quiet_NaN());
  const Tensor terms = padded(values.to(real_type(values)), window, 0);
  Tensor sum;
  for (int64_t cell = 0; cell < window.cells(); ++cell) {
    const auto of_every_window = [&](Tensor plane) {
      int64_t rest = cell;
      for (int i = window.dimensions() - 1; i >= 0; --i) {
        const auto& axis = window.axis(i);
        const int64_t first = rest % axis.kernel * axis.dilation;
        plane = plane.slice_symint(
            2 + i, first, (output.sym_size(2 + i) - 1) * axis.stride + first + 1, axis.stride);
        rest /= axis.kernel;
      }
      return plane;
    };
    const Tensor selected = of_every_window(cells).eq(output).logical_or(offsets.eq(cell));
    const Tensor term = at::where(selected, of_every_window(terms), 0);
    sum = sum.defined() ? sum.add(term) : term;
  }
  return sum.to(values.scalar_type());
}

}  // namespace torchops::pooling_reference
