#include "core/tensors.h"

#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/empty_strided.h>

#include <numeric>

#include "core/strided_copy.h"
#include "core/transpose.h"

namespace torchops {
namespace {

// Dense, but in no memory format.
bool is_permuted(const Tensor& tensor) {
  return !tensor.is_contiguous(tensor.suggest_memory_format()) &&
         tensor.is_non_overlapping_and_dense();
}

#ifdef TORCHOPS_WITH_CUDA
std::optional<StridedCopy> strided_copy(const Tensor& target, const Tensor& source) {
  constexpr int64_t kMostSpan = 1 << 30;
  if (!source.is_cuda() || source.element_size() == 1 || source.numel() < 2 ||
      source.numel() >= kMostSpan)
    return {};
  StridedCopy copy{static_cast<int>(source.element_size()), static_cast<int>(source.numel())};
  int64_t span = 0;
  int64_t continuing = -1;  // the stride that would extend the last dimension
  for (const int64_t dim : order_in_memory(target)) {
    const int64_t size = source.size(dim);
    const int64_t stride = source.stride(dim);
    span += (size - 1) * stride;
    if (span >= kMostSpan || (stride != continuing && copy.dims == StridedCopy::kMostDims))
      return {};
    if (stride != continuing) {
      copy.sizes[copy.dims] = 1;
      copy.strides[copy.dims++] = static_cast<int>(stride);
    }
    copy.sizes[copy.dims - 1] *= static_cast<int>(size);
    continuing = size * stride;
  }
  copy.source = source.const_data_ptr();
  copy.target = target_of(target);
  return copy;
}
#endif

}  // namespace

c10::DimVector order_in_memory(const Tensor& tensor) {
  const at::IntArrayRef strides = tensor.strides();
  c10::DimVector order;
  for (int64_t dim = tensor.dim() - 1; dim >= 0; --dim) {
    if (tensor.size(dim) > 1) order.push_back(dim);
  }
  std::ranges::sort(order, [&](int64_t a, int64_t b) { return strides[a] < strides[b]; });
  return order;
}

void copy_into(const Tensor& target, const Tensor& source) {
#ifdef TORCHOPS_WITH_CUDA
  if (const auto copy = strided_copy(target, source)) return run(current_gpu(), *copy);
#endif
  target.copy_(source);
}

bool has_large_turned_planes(const Tensor& tensor) {
  constexpr int64_t kLeastSide = 8, kLeastGpuArea = 1024;
  return tensor.is_floating_point() && has_turned_planes(tensor) &&
         std::min(tensor.size(-1), tensor.size(-2)) >= kLeastSide &&
         (tensor.is_cpu() || tensor.size(-1) * tensor.size(-2) >= kLeastGpuArea);
}

bool has_turned_planes(const Tensor& tensor) {
  return tensor.dim() >= 2 && !tensor.is_contiguous() && tensor.sym_stride(-2) == 1 &&
         tensor.mT().is_contiguous();
}

void transpose_into(const Tensor& target, const Tensor& source, int64_t rows, int64_t columns,
                    int64_t gap) {
  if (source.numel() == 0) return;
  run_on_device_of(
      source,
      Transpose{static_cast<int>(source.element_size()), source.numel() / (rows * columns), rows,
                columns, source.const_data_ptr(), target_of(target), rows * columns + gap});
}

Tensor dense_in(const Tensor& tensor, at::MemoryFormat format) {
  if (tensor.is_contiguous(format)) return tensor;
  Tensor result = empty(tensor.sym_sizes(), tensor.options(), format);
  if (format == at::MemoryFormat::Contiguous && has_large_turned_planes(tensor)) {
    transpose_into(result, tensor, tensor.size(-1), tensor.size(-2));
    return result;
  }
  const at::MemoryFormat own = tensor.suggest_memory_format();
  if (!tensor.is_floating_point() || !tensor.is_contiguous(own)) {
    copy_into(result, tensor);
    return result;
  }
  const int64_t channels = tensor.size(1);
  const int64_t area = c10::multiply_integers(tensor.sizes().slice(2));
  const bool planar = own == at::MemoryFormat::Contiguous;
  transpose_into(result, tensor, planar ? channels : area, planar ? area : channels);
  return result;
}

Tensor empty_in_order_of(const Tensor& model) {
  return is_permuted(model)
             ? at::empty_strided_symint(model.sym_sizes(), model.sym_strides(), model.options())
             : empty(model.sym_sizes(), model.options(), model.suggest_memory_format());
}

Tensor empty_turned(c10::SymIntArrayRef sizes, const at::TensorOptions& options) {
  std::vector<int64_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::iter_swap(order.end() - 2, order.end() - 1);
  return at::empty_permuted_symint(sizes, order, options);
}

Tensor in_order_of(const Tensor& model, const Tensor& tensor) {
  if (!tensor.defined() || tensor.strides() == model.strides()) return tensor;
  if (has_turned_planes(model)) return dense_in(tensor.mT(), at::MemoryFormat::Contiguous).mT();
  if (!is_permuted(model)) return dense_in(tensor, model.suggest_memory_format());
  Tensor result = empty_in_order_of(model);
  copy_into(result, tensor);
  return result;
}

}  // namespace torchops
