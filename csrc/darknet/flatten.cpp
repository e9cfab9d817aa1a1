// flatten and unflatten: checks, reference and registration.
#include "core/tensors.h"

namespace torchops {
namespace {

constexpr int64_t kLeastToTransposeTwice = 1 << 22;
// Of fewer small planes, the cache keeps all that such a copy reads at once.
constexpr int64_t kManyChannels = 4096;

c10::SymDimVector unflattened_sizes(const Tensor& x, const std::vector<SymInt>& shape) {
  constexpr Checks check("unflatten");
  check.floating("x", x);
  check.rank("x", x, 3, 3, "[B, H·W, C]");
  const size_t count = shape.size();
  const auto known = [&](size_t dim) { return shape[dim].maybe_as_int().value_or(1); };
  int64_t area = 0;
  bool fits = count >= 2 && count <= 4 && shape[count - 2] >= 0 && shape[count - 1] >= 0 &&
              !__builtin_mul_overflow(known(count - 2), known(count - 1), &area) &&
              shape[count - 2] * shape[count - 1] == x.sym_size(1);
  fits = fits && (count < 3 || shape[count - 3] == x.sym_size(2)) &&
         (count < 4 || shape[0] == x.sym_size(0));
  check.that(fits, "expected a shape (H, W), (C, H, W) or (B, C, H, W) that fits x, [B, H·W, C] = ",
             x.sym_sizes(), ", but got ", c10::SymIntArrayRef(shape));
  return {x.sym_size(0), x.sym_size(2), shape[count - 2], shape[count - 1]};
}

// These two are also what serves an input that is not contiguous.
Tensor flatten_reference(const Tensor& x) {
  Checks("flatten").image("x", x);
  return x.permute({0, 2, 3, 1}).clone(at::MemoryFormat::Contiguous).flatten(1, 2);
}

Tensor unflatten_reference(const Tensor& x, const std::vector<SymInt>& shape) {
  const c10::SymDimVector sizes = unflattened_sizes(x, shape);
  return x.mT().clone(at::MemoryFormat::Contiguous).view_symint(sizes);
}

Tensor flatten_planes(const Tensor& x) {
  Checks("flatten").image("x", x);
  Tensor y = empty({x.sym_size(0), x.sym_size(2) * x.sym_size(3), x.sym_size(1)}, x.options());
  if (!y.is_meta())
    transpose_into(y, dense_in(x, at::MemoryFormat::Contiguous), y.size(2), y.size(1));
  return y;
}

Tensor unflatten_pixels(const Tensor& x, const std::vector<SymInt>& shape) {
  Tensor y = empty(unflattened_sizes(x, shape), x.options());
  if (!y.is_meta()) transpose_into(y, x.contiguous(), x.size(1), x.size(2));
  return y;
}

// Both gradients are views, as they would be in plain PyTorch.
Tensor flatten_backward(const Tensor& grad_y, const std::vector<SymInt>& x_size) {
  Checks("flatten").rank("grad_y", grad_y, 3, 3, "[B, H·W, C]");
  return grad_y.mT().view_symint(x_size);
}

Tensor unflatten_backward(const Tensor& grad_y) {
  Checks("unflatten").image("grad_y", grad_y);
  return grad_y.flatten(2).mT();
}

Tensor flatten(const Tensor& x) {
  static const Call fused("_flatten");
  // Two passes over whole sectors are quicker than one copy that reads an element at a time.
  const bool transposes =
      x.is_contiguous() ||
      (x.is_cuda() && x.dim() == 4 && x.sym_numel().maybe_as_int() > kLeastToTransposeTwice &&
       has_turned_planes(x) && (has_large_turned_planes(x) || x.sym_size(1) >= kManyChannels));
  return transposes ? fused(x)[0] : flatten_reference(x);
}

Tensor unflatten(const Tensor& x, const std::vector<SymInt>& shape) {
  static const Call fused("_unflatten");
  const c10::SymDimVector sizes = unflattened_sizes(x, shape);
  // Without the batch, the shape stays right when vmap makes that larger.
  return x.is_contiguous() ? fused(x, c10::SymIntArrayRef(sizes).slice(2))[0]
                           : unflatten_reference(x, shape);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define(library, "_flatten(Tensor x) -> Tensor y", flatten_planes, flatten_reference)
      .batching(1)
      .backward("_flatten_backward(Tensor grad_y, SymInt[] x_size) -> Tensor grad_x", {},
                flatten_backward);
  define(library, "_unflatten(Tensor x, SymInt[] shape) -> Tensor y", unflatten_pixels,
         unflatten_reference)
      .batching(1)
      .backward("_unflatten_backward(Tensor grad_y) -> Tensor grad_x", {}, unflatten_backward);

  define_composite(library, "flatten(Tensor x) -> Tensor", flatten);
  define_composite(library, "unflatten(Tensor x, SymInt[] shape) -> Tensor", unflatten);
}

}  // namespace torchops
