// From tensors to the pointers that kernels take, and on to the kernel for their device.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>

#include "core/access.h"
#include "core/checks.h"
#include "core/device.h"

namespace torchops {

inline DType dtype_of(const Tensor& tensor) {
  if (!tensor.defined()) return DType::float32;
  const at::ScalarType type = tensor.scalar_type();
  if (type == at::kDouble) return DType::float64;
  if (type == at::kHalf) return DType::float16;
  if (type == at::kBFloat16) return DType::bfloat16;
  return type == at::kBool ? DType::boolean : DType::float32;
}

inline void* target_of(const Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr() : nullptr;
}

// A vector is a single row, and an absent tensor has no data.
inline StridedMatrix matrix_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.const_data_ptr(), tensor.stride(0), tensor.stride(-1)};
}

// Whether the tensor would be contiguous with its last two dimensions swapped, and is not as it is.
bool has_turned_planes(const Tensor& tensor);

// The same, for planes that fill enough of a transposition's tiles.
bool has_large_turned_planes(const Tensor& tensor);

// The dimensions of more than one element, from the fastest in memory to the slowest.
c10::DimVector order_in_memory(const Tensor& tensor);

// `target.copy_(source)` for a kernel. The target is new, or a view of all of a new tensor, and has
// the source's shape and type.
void copy_into(const Tensor& target, const Tensor& source);

// `tensor.contiguous(format)`, for a kernel. Dense tensors in another order are transposed faster.
Tensor dense_in(const Tensor& tensor, at::MemoryFormat format);

// A new tensor like `model`: with its strides if they leave no gaps, and else in its memory format.
Tensor empty_in_order_of(const Tensor& model);

// The same values, as dense as `empty_in_order_of(model)` and in its order.
Tensor in_order_of(const Tensor& model, const Tensor& tensor);

// Keeps alive the copies that are made to give inputs the layout that a kernel needs.
class Inputs {
 public:
  const void* as_is(const Tensor& tensor) {
    if (!tensor.defined()) return nullptr;
    held_.push_back(tensor);
    return tensor.const_data_ptr();
  }

  const void* dense(const Tensor& tensor, at::MemoryFormat format = at::MemoryFormat::Contiguous) {
    return tensor.defined() ? as_is(dense_in(tensor, format)) : nullptr;
  }

  Input dense(const Tensor& value, const Tensor& tangent) { return {dense(value), dense(tangent)}; }

  // Dense, and on a GPU also starting on a 16-byte boundary.
  const void* aligned(const Tensor& tensor,
                      at::MemoryFormat format = at::MemoryFormat::Contiguous) {
    if (!tensor.defined()) return nullptr;
    const Tensor ordered = dense_in(tensor, format);
    return as_is(is_aligned(ordered) ? ordered : ordered.clone(format));
  }

  // The same in the order of a dense `model`.
  const void* aligned_like(const Tensor& model, const Tensor& tensor) {
    const Tensor ordered = in_order_of(model, tensor);
    return as_is(is_aligned(ordered) ? ordered : ordered.clone());
  }

  Input aligned(const Tensor& value, const Tensor& tangent,
                at::MemoryFormat format = at::MemoryFormat::Contiguous) {
    return {aligned(value, format), aligned(tangent, format)};
  }

 private:
  static bool is_aligned(const Tensor& tensor) {
    return !tensor.defined() || !tensor.is_cuda() ||
           reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kPackBytes == 0;
  }

  c10::SmallVector<Tensor, 16> held_;
};

// A tensor that a kernel changes, through a dense copy if need be. It must outlive this.
class UpdatedInPlace {
 public:
  explicit UpdatedInPlace(const Tensor& tensor,
                          at::MemoryFormat format = at::MemoryFormat::Contiguous)
      : tensor_(tensor),
        copy_(tensor.is_contiguous(format) ? Tensor() : tensor.contiguous(format)) {
    at::assert_no_internal_overlap(tensor);
  }

  const Tensor& dense() const { return copy_.defined() ? copy_ : tensor_; }

  void commit() const {
    if (copy_.defined()) tensor_.copy_(copy_);
    // Autograd must know, in case it saved the old values.
    if (!tensor_.is_inference()) tensor_.unsafeGetTensorImpl()->bump_version();
  }

 private:
  const Tensor& tensor_;
  Tensor copy_;
};

inline Tensor empty(c10::SymIntArrayRef sizes, const at::TensorOptions& options,
                    at::MemoryFormat format = at::MemoryFormat::Contiguous) {
  return at::empty_symint(sizes, options, format);
}

// A new tensor that has turned planes.
Tensor empty_turned(c10::SymIntArrayRef sizes, const at::TensorOptions& options);

// A new tensor of the same shape and type, if `wanted` and there is such a tensor.
inline Tensor gradient_for(const Tensor& tensor, bool wanted,
                           at::MemoryFormat format = at::MemoryFormat::Contiguous) {
  if (!wanted || !tensor.defined() || !tensor.is_floating_point()) return {};
  return empty(tensor.sym_sizes(), tensor.options(), format);
}

// The same for each tensor, by the bits of `wanted`.
inline Tensors gradients_for(Tensors tensors, int64_t wanted) {
  for (int i = 0; i < static_cast<int>(tensors.size()); ++i) {
    tensors[i] = gradient_for(tensors[i], wants(wanted, i));
  }
  return tensors;
}

inline Tensor cast(const Tensor& tensor, at::ScalarType type) {
  return tensor.defined() && tensor.scalar_type() != type ? tensor.to(type) : tensor;
}

inline Tensors zeroed(Tensors tensors) {
  for (const Tensor& tensor : tensors) {
    if (tensor.defined()) tensor.zero_();
  }
  return tensors;
}

// A second backward's results: the gradients for the incoming gradients, then for the inputs.
inline Tensors joined(Tensors first, const Tensors& second) {
  first.append(second.begin(), second.end());
  return first;
}

// Keeps the tensors whose bit is set.
inline Tensors only(int64_t wanted, Tensors tensors) {
  for (int i = 0; i < static_cast<int>(tensors.size()); ++i) {
    if (!wants(wanted, i)) tensors[i].reset();
  }
  return tensors;
}

template <class Arguments>
void run_on_device_of(const Tensor& tensor, const Arguments& arguments) {
  if (tensor.is_cpu()) return run(Cpu{}, arguments);
#ifdef TORCHOPS_WITH_CUDA
  run(current_gpu(), arguments);
#else
  TORCH_CHECK(
      false, "torchops was built without CUDA, but got a tensor on ", tensor.device(),
      ". Install it again with the CUDA Toolkit's nvcc on the PATH and TORCHOPS_CPU_ONLY unset.");
#endif
}

// Fills the dense `target` with the source's dense matrices of rows × columns, transposed. In the
// source, a `gap` of so many elements follows each.
void transpose_into(const Tensor& target, const Tensor& source, int64_t rows, int64_t columns,
                    int64_t gap = 0);

}  // namespace torchops
