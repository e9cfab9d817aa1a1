// Argument checks, whose errors name the operator, the argument, what was expected and what came.
#pragma once

#include <c10/util/StringUtil.h>

#include "core/operator.h"

namespace torchops {

// Except for `floating`, `rank` and `image`, an absent tensor passes.
class Checks {
 public:
  constexpr explicit Checks(const char* op) : op_(op) {}

  template <class... Parts>
  void that(bool condition, const Parts&... message) const {
    TORCH_CHECK_VALUE(condition, op_, ": ", message...);
  }

  void floating(const char* name, const Tensor& tensor) const;
  // `layout` names the dimensions, as in "[B, N, C]".
  void rank(const char* name, const Tensor& tensor, int64_t least, int64_t most,
            const char* layout) const;
  // Floating, and [B, C, H, W].
  void image(const char* name, const Tensor& tensor) const;
  void shape(const char* name, const Tensor& tensor, c10::SymIntArrayRef sizes,
             const char* layout) const;
  void dtype(const char* name, const Tensor& tensor,
             std::initializer_list<at::ScalarType> allowed) const;
  // The type of `other`, or float32 beside a 16-bit one.
  void parameter_dtype(const char* name, const Tensor& tensor, const Tensor& other) const;
  // The same shape and type. An absent `other` allows no tensor.
  void like(const char* name, const Tensor& tensor, const char* other_name,
            const Tensor& other) const;

 private:
  const char* op_;
};

// Whether a reference is running for torch.func inside autocast. Autocast is off for its forward
// pass, but would lower the matrix products of its backward pass.
bool backward_may_be_autocast();

// Whether autograd may want this tensor's gradient. vmap hides whether it requires one.
inline bool may_be_recorded(const Tensor& tensor) {
  return tensor.defined() && at::GradMode::is_enabled() &&
         (tensor.requires_grad() || tensor.key_set().has_any(c10::functorch_transforms_ks));
}

// The type that sums of this tensor run in.
inline at::ScalarType real_type(const Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

}  // namespace torchops
