#include "core/checks.h"

namespace torchops {
namespace {

std::string names_of(std::initializer_list<at::ScalarType> types) {
  std::string names;
  for (const auto* type = types.begin(); type != types.end(); ++type) {
    if (std::find(types.begin(), type, *type) != type) continue;
    names += (names.empty() ? "" : " or ") + std::string(c10::getDtypeNames(*type).first);
  }
  return names;
}

bool has_sizes(const Tensor& tensor, c10::SymIntArrayRef sizes) {
  const c10::SymIntArrayRef actual = tensor.sym_sizes();
  return std::ranges::equal(actual, sizes, [](const SymInt& a, const SymInt& b) {
    if (!a.is_heap_allocated() && !b.is_heap_allocated()) return a == b;
    return a.sym_eq(b).expect_true(__FILE__, __LINE__);
  });
}

}  // namespace

void Checks::floating(const char* name, const Tensor& tensor) const {
  TORCH_CHECK_TYPE(tensor.defined(), op_, ": expected a tensor for ", name, ", but got None");
  dtype(name, tensor, {at::kDouble, at::kFloat, at::kHalf, at::kBFloat16});
}

void Checks::rank(const char* name, const Tensor& tensor, int64_t least, int64_t most,
                  const char* layout) const {
  TORCH_CHECK_TYPE(tensor.defined(), op_, ": expected a tensor for ", name, ", but got None");
  TORCH_CHECK_VALUE(tensor.dim() >= least && tensor.dim() <= most, op_, ": expected ", name,
                    " of shape ", layout, ", but got ", tensor.dim(),
                    " dimensions: ", tensor.sym_sizes());
}

void Checks::image(const char* name, const Tensor& tensor) const {
  floating(name, tensor);
  rank(name, tensor, 4, 4, "[B, C, H, W]");
}

void Checks::shape(const char* name, const Tensor& tensor, c10::SymIntArrayRef sizes,
                   const char* layout) const {
  TORCH_CHECK_VALUE(!tensor.defined() || has_sizes(tensor, sizes), op_, ": expected ", name,
                    " of shape ", layout, " = ", sizes, ", but got ", tensor.sym_sizes());
}

void Checks::dtype(const char* name, const Tensor& tensor,
                   std::initializer_list<at::ScalarType> allowed) const {
  if (!tensor.defined()) return;
  TORCH_CHECK_TYPE(std::ranges::contains(allowed, tensor.scalar_type()), op_, ": expected ", name,
                   " of dtype ", names_of(allowed), ", but got ", names_of({tensor.scalar_type()}));
}

void Checks::parameter_dtype(const char* name, const Tensor& tensor, const Tensor& other) const {
  dtype(name, tensor, {other.scalar_type(), real_type(other)});
}

void Checks::like(const char* name, const Tensor& tensor, const char* other_name,
                  const Tensor& other) const {
  if (!tensor.defined()) return;
  that(other.defined(), "expected no ", name, ", since there is no ", other_name);
  TORCH_CHECK_VALUE(has_sizes(tensor, other.sym_sizes()), op_, ": expected ", name,
                    " of the shape of ", other_name, ", ", other.sym_sizes(), ", but got ",
                    tensor.sym_sizes());
  dtype(name, tensor, {other.scalar_type()});
}

}  // namespace torchops
