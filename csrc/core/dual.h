// Dual numbers, which give every operator its second backward without a second derivation.
//
// The second backward receives a cotangent v for each input gradient. Run at x + εv, the forward
// formula's ε part is the gradient for the incoming gradient, and (because Hessians are symmetric)
// the backward formula's ε part is the gradient for x. So kernels are templates over a scalar S,
// real or dual, and store `leading(result)`.
#pragma once

#include "core/scalar.h"

namespace torchops {

template <class T>
struct Dual {
  T value;
  T tangent;
};

template <class S>
struct ScalarTraits {
  using Real = S;
  static constexpr int parts = 1;
};

template <class T>
struct ScalarTraits<Dual<T>> {
  using Real = T;
  static constexpr int parts = 2;
};

template <class S>
using PartOf = typename ScalarTraits<S>::Real;
template <class S>
constexpr int kParts = ScalarTraits<S>::parts;
template <class S>
constexpr bool kIsDual = kParts<S> == 2;
template <class S>
concept NotDual = !kIsDual<S>;

// T, made dual if S is.
template <class S, class T>
using Like = std::conditional_t<kIsDual<S>, Dual<T>, T>;

template <class R, class Body>
void with_scalar(bool dual, Body&& body) {
  return dual ? body(Dual<R>{}) : body(R{});
}

template <class T>
TORCHOPS_INLINE Dual<T> make_dual(T value, T tangent) {
  return {value, tangent};
}

template <class S>
TORCHOPS_INLINE S make_scalar(PartOf<S> value, PartOf<S> tangent = {}) {
  if constexpr (kIsDual<S>) {
    return {value, tangent};
  } else {
    return value;
  }
}

template <class S>
TORCHOPS_INLINE PartOf<S> primal(const S& x) {
  if constexpr (kIsDual<S>) {
    return x.value;
  } else {
    return x;
  }
}

// The highest derivative that x carries.
template <class S>
TORCHOPS_INLINE PartOf<S> leading(const S& x) {
  if constexpr (kIsDual<S>) {
    return x.tangent;
  } else {
    return x;
  }
}

template <class S>
TORCHOPS_INLINE S select(bool condition, const S& yes, const S& no) {
  return make_scalar<S>(condition ? primal(yes) : primal(no),
                        condition ? leading(yes) : leading(no));
}

template <class S>
TORCHOPS_INLINE constexpr PartOf<S> constant(double x) {
  return static_cast<PartOf<S>>(x);
}

// `yes`, or else a number.
template <class S>
TORCHOPS_INLINE S select_or(bool condition, const S& yes, double no) {
  return select(condition, yes, make_scalar<S>(constant<S>(no)));
}

template <class S>
TORCHOPS_INLINE S zero_unless(bool condition, const S& x) {
  return select(condition, x, S{});
}

template <class A>
TORCHOPS_INLINE Dual<A> operator-(const Dual<A>& a) {
  return {-a.value, -a.tangent};
}

template <class A>
TORCHOPS_INLINE Dual<A> operator+(const Dual<A>& a, const Dual<A>& b) {
  return {a.value + b.value, a.tangent + b.tangent};
}

template <class A>
TORCHOPS_INLINE Dual<A> operator+(const Dual<A>& a, const PartOf<Dual<A>>& b) {
  return {a.value + b, a.tangent};
}

template <class A>
TORCHOPS_INLINE Dual<A> operator+(const PartOf<Dual<A>>& a, const Dual<A>& b) {
  return b + a;
}

template <class A, class B>
TORCHOPS_INLINE Dual<A> operator-(const Dual<A>& a, const B& b) {
  return a + -b;
}

template <class A>
TORCHOPS_INLINE Dual<A> operator-(const PartOf<Dual<A>>& a, const Dual<A>& b) {
  return a + -b;
}

// Products mix types, so that a dual scalar can scale a dual SIMD vector.
template <class A, class B>
TORCHOPS_INLINE auto operator*(const Dual<A>& a, const Dual<B>& b) {
  return make_dual(a.value * b.value, a.tangent * b.value + a.value * b.tangent);
}

template <class A, NotDual B>
TORCHOPS_INLINE auto operator*(const Dual<A>& a, const B& b) {
  return make_dual(a.value * b, a.tangent * b);
}

template <NotDual A, class B>
TORCHOPS_INLINE auto operator*(const A& a, const Dual<B>& b) {
  return b * a;
}

template <class A, class B>
TORCHOPS_INLINE Dual<A>& operator+=(Dual<A>& a, const B& b) {
  return a = a + b;
}

template <class A, class B>
TORCHOPS_INLINE Dual<A>& operator-=(Dual<A>& a, const B& b) {
  return a = a - b;
}

}  // namespace torchops
