#include "core/sweep_layout.h"

#include <numeric>

namespace torchops {
namespace {

// Whether a single row is worth a second launch for its last few channels.
bool has_many_channels(const Sweep& sweep) {
  constexpr int64_t kManyChannels = 32;
  return sweep.channels >= kManyChannels && sweep.columns() > 4 * kSmallSweep;
}

// Whether each of a GPU's threads, which takes a column through the rows, has too little to do.
bool has_few_rows(const Sweep& sweep) {
  constexpr int64_t kFewBytes = 8;
  return sweep.rows * size_of(sweep.dtype) <= kFewBytes;
}

// An order lists dimensions as `order_in_memory` does.
c10::DimVector order_of_format(at::IntArrayRef sizes, at::MemoryFormat format) {
  const bool planar = format == at::MemoryFormat::Contiguous;
  c10::DimVector order;
  if (!planar && sizes[1] > 1) order.push_back(1);
  for (auto dim = static_cast<int64_t>(sizes.size()) - 1; dim >= 0; --dim) {
    if (sizes[dim] > 1 && (planar || dim != 1)) order.push_back(dim);
  }
  return order;
}

// How many of `dims`, from the first, have evenly spaced elements.
size_t even_run(const Tensor& tensor, at::IntArrayRef dims) {
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  size_t count = std::min<size_t>(dims.size(), 1);
  while (count < dims.size() &&
         strides[dims[count]] == strides[dims[count - 1]] * sizes[dims[count - 1]])
    ++count;
  return count;
}

int64_t count_of(const Tensor& tensor, at::IntArrayRef dims) {
  int64_t count = 1;
  for (const int64_t dim : dims) count *= tensor.size(dim);
  return count;
}

std::optional<Spacing> spacing_of(const Tensor& tensor, at::IntArrayRef dims) {
  const int64_t count = count_of(tensor, dims);
  Spacing spacing;
  for (int digit = 0; !dims.empty(); ++digit) {
    const size_t run = even_run(tensor, dims);
    if (digit == Spacing::kDigits || tensor.stride(dims[0]) > INT_MAX) return {};
    spacing.steps[digit] = static_cast<int>(tensor.stride(dims[0]));
    if (run < dims.size() && count > INT_MAX) return {};
    if (run < dims.size() && digit + 1 < Spacing::kDigits)
      spacing.sizes[digit] = static_cast<int>(count_of(tensor, dims.slice(0, run)));
    dims = dims.slice(run);
  }
  return spacing;
}

// The dimensions that make up the columns, and those that make up the rows.
struct Cut {
  at::IntArrayRef across, down;

  Cut(at::IntArrayRef order, size_t columns)
      : across(order.slice(0, columns)), down(order.slice(columns)) {}

  int64_t pitch(const Tensor& tensor) const { return down.empty() ? 0 : tensor.stride(down[0]); }

  std::optional<Placement> place(const Tensor& tensor) const {
    constexpr int64_t kMostInCache = 1 << 16;
    const std::optional<Spacing> spacing = spacing_of(tensor, across);
    if (!spacing || even_run(tensor, down) < down.size()) return {};
    // A transposed input is read a cache line for each element.
    const auto is_nearer = [&](int64_t stride) { return stride > 0 && stride < spacing->steps[0]; };
    const bool transposed =
        is_nearer(pitch(tensor)) || is_nearer(spacing->steps[1]) || is_nearer(spacing->steps[2]);
    if (transposed && tensor.numel() > kMostInCache) return {};
    return Placement{pitch(tensor), *spacing};
  }
};

void place(Sweep& sweep, size_t n, const void* data, const Placement& placement) {
  sweep.inputs[n] = {data, placement.pitch};
  sweep.spacings[n] = placement.spacing;
}

// Rows end at the outputs' first gap, or else where an input's elements stop being evenly spaced,
// or else where its spacing would need more digits.
Cut flat_cut(at::IntArrayRef order, c10::ArrayRef<Tensor> inputs, c10::ArrayRef<Tensor> outputs) {
  size_t most = order.size();
  for (const Tensor& output : outputs) {
    if (output.defined() && !order.empty())
      most = std::min(most, output.stride(order[0]) == 1 ? even_run(output, order) : 0);
  }
  const auto suits_all = [&](size_t columns) {
    return std::ranges::all_of(inputs, [&](const Tensor& input) {
      return !input.defined() || Cut(order, columns).place(input);
    });
  };
  if (most < order.size()) return {order, most};
  size_t even = most;
  for (const Tensor& input : inputs) {
    if (input.defined()) even = std::min(even, even_run(input, order));
  }
  for (const size_t columns : {even, std::min<size_t>(most, Spacing::kDigits)}) {
    if (suits_all(columns)) return {order, columns};
  }
  return {order, most};
}

}  // namespace

Sweep sweep_over(at::IntArrayRef sizes, at::MemoryFormat format, Channels channels, DType dtype) {
  const int64_t count = c10::multiply_integers(sizes);
  if (channels == Channels::last) return {dtype, 1, count / sizes.back(), sizes.back(), 1};
  const int64_t batch = sizes[0];
  const int64_t depth = sizes[1];
  const int64_t area = count / (batch * depth);
  const bool planar = format == at::MemoryFormat::Contiguous;
  if (channels == Channels::second)
    return planar ? Sweep{dtype, 1, batch, depth, area} : Sweep{dtype, 1, batch * area, depth, 1};
  if (channels == Channels::of_each_sample)
    return planar ? Sweep{dtype, 1, 1, batch * depth, area} : Sweep{dtype, batch, area, depth, 1};
  return planar ? Sweep{dtype, batch, depth, area, 1} : Sweep{dtype, 1, 1, batch * area, depth};
}

void give_planes_rows(Sweep& sweep, c10::ArrayRef<Tensor> inputs) {
  constexpr int64_t kLeastSide = 8;
  const Tensor& x = inputs[0];
  const auto is_dense = [](const Tensor& input) {
    return !input.defined() || input.is_contiguous();
  };
  const bool in_packs =
      sweep.dtype != DType::float64 &&
      (x.numel() * x.element_size() % kPackBytes == 0 || has_many_channels(sweep)) &&
      std::ranges::all_of(inputs, is_dense);
  if (x.is_cuda() && !in_packs && x.numel() > kSmallSweep &&
      std::min(x.size(2), x.size(3)) >= kLeastSide)
    sweep = {sweep.dtype, sweep.channels, x.size(2), 1, x.size(3)};
}

bool has_few_odd_rows(const Sweep& sweep) {
  return sweep.inner > 1 && has_few_rows(sweep) &&
         sweep.columns() * size_of(sweep.dtype) % kPackBytes != 0 &&
         sweep.groups * sweep.rows * sweep.columns() > 8 * kSmallSweep;
}

std::optional<Sweep> take_odd_channels(Sweep& sweep) {
  if (sweep.groups * sweep.rows > 1 || !has_many_channels(sweep) || !sweep.has_dense_columns() ||
      !sweep.parameter_spacing.is_dense())
    return {};
  const int64_t pack = kPackBytes / size_of(sweep.dtype);
  const int64_t odd = sweep.channels % (pack / std::gcd(sweep.inner, pack));
  if (odd == 0) return {};
  sweep.channels -= odd;
  Sweep rest = sweep;
  rest.channels = odd;
  const auto skip = [](auto& operand, DType dtype, int64_t count) {
    if (operand.data != nullptr) operand.data = advance(operand.data, dtype, count);
  };
  for (int n = 0; n < Sweep::kMost; ++n) {
    skip(rest.inputs[n], sweep.dtype, sweep.columns());
    skip(rest.outputs[n], sweep.dtype, sweep.columns());
    skip(rest.parameters[n], rest.parameters[n].dtype, sweep.channels);
    skip(rest.sums[n], rest.sums[n].dtype, sweep.channels);
    sweep.inputs[n].pitch = sweep.outputs[n].pitch = sweep.columns();
  }
  return rest;
}

std::optional<Placement> placement_of(const Tensor& tensor, at::MemoryFormat format,
                                      int64_t columns) {
  if (tensor.is_contiguous(format)) return Placement{columns, {}};
  const c10::DimVector order = order_of_format(tensor.sizes(), format);
  size_t across = 0;
  for (int64_t count = 1; count < columns; ++across) count *= tensor.size(order[across]);
  return Cut(order, across).place(tensor);
}

void place_input(Sweep& sweep, size_t n, const Tensor& tensor, at::MemoryFormat format,
                 Inputs& held) {
  if (!tensor.defined()) return;
  auto placement = placement_of(tensor, format, sweep.columns());
  if (placement && !placement->spacing.is_dense() && tensor.is_cuda() &&
      tensor.numel() > kSmallSweep * sweep.rows * sweep.rows && has_few_rows(sweep))
    placement.reset();
  place(sweep, n, placement ? held.as_is(tensor) : held.dense(tensor, format),
        placement.value_or(Placement{sweep.columns(), {}}));
}

Sweep flat_sweep(c10::ArrayRef<Tensor> inputs, c10::ArrayRef<Tensor> outputs, Inputs& held) {
  const Tensor& model =
      *std::ranges::find_if(outputs, [](const Tensor& output) { return output.defined(); });
  const auto is_like_model = [&](const Tensor& tensor) {
    return !tensor.defined() || tensor.strides() == model.strides();
  };
  const bool one_run = model.is_non_overlapping_and_dense() &&
                       std::ranges::all_of(inputs, is_like_model) &&
                       std::ranges::all_of(outputs, is_like_model);
  const c10::DimVector order = one_run ? c10::DimVector() : order_in_memory(model);
  const Cut cut = one_run ? Cut(order, 0) : flat_cut(order, inputs, outputs);
  const int64_t rows = count_of(model, cut.down);
  Sweep sweep{dtype_of(model), 1, rows, 1, model.numel() / rows};
  for (size_t n = 0; n < inputs.size(); ++n) {
    if (!inputs[n].defined()) continue;
    if (const auto placement = one_run ? Placement{} : cut.place(inputs[n])) {
      place(sweep, n, held.as_is(inputs[n]), *placement);
    } else {
      const Tensor copy = in_order_of(model, inputs[n]);
      const auto ordered = cut.place(copy);
      TORCH_INTERNAL_ASSERT(ordered, "an output with gaps must be in a memory format");
      place(sweep, n, held.as_is(copy), *ordered);
    }
  }
  for (size_t n = 0; n < outputs.size(); ++n) {
    if (outputs[n].defined()) sweep.outputs[n] = {target_of(outputs[n]), cut.pitch(outputs[n])};
  }
  return sweep;
}

}  // namespace torchops
