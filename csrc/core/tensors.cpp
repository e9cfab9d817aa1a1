#include "core/tensors.h"

#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/empty_strided.h>

#include <numeric>

#include "core/transpose.h"

namespace torchops {
namespace {

// Dense, but in no memory format.
bool is_permuted(const Tensor& tensor) {
  return !tensor.is_contiguous(tensor.suggest_memory_format()) &&
         tensor.is_non_overlapping_and_dense();
}

}  // namespace

bool has_large_turned_planes(const Tensor& tensor) {
  constexpr int64_t kLeastSide = 8, kLeastArea = 1024;
  return tensor.is_floating_point() && has_turned_planes(tensor) &&
         std::min(tensor.size(-1), tensor.size(-2)) >= kLeastSide &&
         tensor.size(-1) * tensor.size(-2) >= kLeastArea;
}

bool has_turned_planes(const Tensor& tensor) {
  return tensor.dim() >= 2 && !tensor.is_contiguous() && tensor.sym_stride(-2) == 1 &&
         tensor.mT().is_contiguous();
}

void transpose_into(const Tensor& target, const Tensor& source, int64_t rows, int64_t columns) {
  if (source.numel() == 0) return;
  run_on_device_of(
      source, Transpose{static_cast<int>(source.element_size()), source.numel() / (rows * columns),
                        rows, columns, source.const_data_ptr(), target_of(target)});
}

Tensor dense_in(const Tensor& tensor, at::MemoryFormat format) {
  if (tensor.is_contiguous(format)) return tensor;
  if (format == at::MemoryFormat::Contiguous && has_large_turned_planes(tensor)) {
    Tensor result = empty(tensor.sym_sizes(), tensor.options());
    transpose_into(result, tensor, tensor.size(-1), tensor.size(-2));
    return result;
  }
  const at::MemoryFormat own = tensor.suggest_memory_format();
  if (!tensor.is_floating_point() || !tensor.is_contiguous(own)) return tensor.contiguous(format);
  Tensor result = empty(tensor.sym_sizes(), tensor.options(), format);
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
  return is_permuted(model) ? empty_in_order_of(model).copy_(tensor)
                            : dense_in(tensor, model.suggest_memory_format());
}

}  // namespace torchops
