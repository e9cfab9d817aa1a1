// Whole tensors as the scalars of a formula, which makes the formula its own ATen reference.
#pragma once

#include <ATen/ops/full_like.h>
#include <ATen/ops/where.h>

#include "core/activation.h"
#include "core/operator.h"

namespace torchops {

struct Composed {
  Tensor tensor;
};

// A condition for each element.
struct Conditions {
  Tensor tensor;
};

template <>
struct ScalarTraits<Composed> {
  using Real = double;
  static constexpr int parts = 1;
};

// NOLINTBEGIN(bugprone-macro-parentheses)
#define TORCHOPS_BINARY(symbol, Result, method)                         \
  inline Result operator symbol(const Composed& a, const Composed& b) { \
    return {a.tensor.method(b.tensor)};                                 \
  }                                                                     \
  inline Result operator symbol(const Composed& a, double b) { return {a.tensor.method(b)}; }
#define TORCHOPS_UNARY(name) \
  inline Composed name(const Composed& x) { return {x.tensor.name()}; }
// NOLINTEND(bugprone-macro-parentheses)
TORCHOPS_BINARY(+, Composed, add)
TORCHOPS_BINARY(-, Composed, sub)
TORCHOPS_BINARY(*, Composed, mul)
TORCHOPS_BINARY(<, Conditions, lt)
TORCHOPS_BINARY(<=, Conditions, le)
TORCHOPS_BINARY(>, Conditions, gt)
TORCHOPS_BINARY(>=, Conditions, ge)
TORCHOPS_BINARY(!=, Conditions, ne)
TORCHOPS_UNARY(exp)
TORCHOPS_UNARY(log)
TORCHOPS_UNARY(tanh)
TORCHOPS_UNARY(sigmoid)
TORCHOPS_UNARY(reciprocal)
TORCHOPS_UNARY(floor)
TORCHOPS_UNARY(abs)
#undef TORCHOPS_BINARY
#undef TORCHOPS_UNARY

inline Composed operator-(const Composed& a) { return {a.tensor.neg()}; }
inline Composed operator+(double a, const Composed& b) { return b + a; }
inline Composed operator-(double a, const Composed& b) { return -b + a; }
inline Composed operator*(double a, const Composed& b) { return b * a; }
inline Conditions operator!(const Conditions& a) { return {a.tensor.logical_not()}; }
inline Composed primal(const Composed& x) { return x; }
inline Composed magnitude(const Composed& x) { return abs(x); }
inline Composed uniform_like(const Composed& x, double value) {
  return {at::full_like(x.tensor, value)};
}

inline Composed select(const Conditions& condition, const Composed& yes, const Composed& no) {
  return {at::where(condition.tensor, yes.tensor, no.tensor)};
}

inline Composed select_or(const Conditions& condition, const Composed& yes, double no) {
  return {at::where(condition.tensor, yes.tensor, no)};
}

Composed activate(Activation kind, const Composed& x);

}  // namespace torchops
