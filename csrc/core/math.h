// Elementary functions of real and dual scalars, for host and device.
//
// The host forms have no branches and call no library, so that loops over them vectorise.
#pragma once

#include <cmath>
#include <concepts>
#include <limits>

#include "core/dual.h"

namespace torchops {

template <std::floating_point R>
TORCHOPS_INLINE R infinity() {
  return static_cast<R>(INFINITY);
}

template <std::floating_point R>
TORCHOPS_INLINE R magnitude(R x) {
  return std::fabs(x);
}

template <class S>
TORCHOPS_INLINE bool is_finite(const S& x) {
  return magnitude(primal(x)) < infinity<PartOf<S>>();
}

namespace detail {

template <class R>
struct Binary {
  static constexpr bool wide = sizeof(R) == 8;
  using Bits = std::conditional_t<wide, uint64_t, uint32_t>;
  static constexpr int mantissa = wide ? 52 : 23;
  static constexpr Bits bias = wide ? 1023 : 127;
  // Adding this rounds to an integer, and leaves that integer in the low bits.
  static constexpr R rounder = static_cast<R>(Bits{3} << (mantissa - 1));
  // ln 2, split so that a small integer times the first part is exact.
  static constexpr R ln2_high = 0.693359375;
  static constexpr R ln2_low = static_cast<R>(-2.1219444005469058276788e-4);
};

// Returns e^r - 1, where x = n·ln 2 + r and |r| ≤ ln 2 / 2, and sets `scale` to 2^(n + Shift). One
// power past the largest finite one is infinity.
template <int Shift = 0, class R>
TORCHOPS_INLINE R reduced_expm1(R x, R& scale) {
  using B = Binary<R>;
  constexpr R kBiased = B::rounder + (static_cast<R>(B::bias) + Shift);
  const R rounded = x * static_cast<R>(1.4426950408889634074) + kBiased;
  const R n = rounded - kBiased;
  scale = bit_cast<R>(bit_cast<typename B::Bits>(rounded) << B::mantissa);
  const R r = (x - n * B::ln2_high) - n * B::ln2_low;
  R series = 0;
  if constexpr (B::wide) {
    // The even and the odd powers are two chains, which run side by side.
    R odd = R{1} / 6227020800;
    R coefficient = series = odd * 13;
    TORCHOPS_UNROLL
    for (int k = 12; k > 2; k -= 2) {
      odd = odd * (r * r) + (coefficient *= k);
      series = series * (r * r) + (coefficient *= k - 1);
    }
    series += odd * r;
  } else {
    // Fitted for the least relative error, which is 1.4e-8.
    series = (((1.38825216e-3F * r + 8.36652067e-3F) * r + 4.16671999e-2F) * r + 0.166665436F) * r +
             0.499999982F;
  }
  return r + r * r * series;
}

// Results that would be subnormal are zero: arithmetic on subnormals is slow.
template <class R>
constexpr R kLowestExponent = Binary<R>::wide ? -707 : -86;

template <class R>
TORCHOPS_INLINE R within_exponents(R x) {
  return lesser(greater(x, kLowestExponent<R>), R{Binary<R>::wide ? 710 : 89});
}

}  // namespace detail

// A choice between values of any type. GCC would turn a mask made from the condition into an
// integer multiplication.
template <class S>
TORCHOPS_INLINE S either(bool first, const S& a, const S& b) {
  if constexpr (kIsDual<S>) {
    return {either(first, a.value, b.value), either(first, a.tangent, b.tangent)};
  } else {
    return first ? a : b;
  }
}

template <std::floating_point R>
TORCHOPS_INLINE R reciprocal(R x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<R, float>) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }
#endif
  return 1 / x;
}

template <std::floating_point R>
TORCHOPS_INLINE R exp(R x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<R, float>) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.4426950408889634F));
    return result;
  } else {
    return ::exp(x);
  }
#else
  R half_scale;
  const R fraction = detail::reduced_expm1<-1>(detail::within_exponents(x), half_scale);
  return x < detail::kLowestExponent<R> ? 0 : (2 * fraction + 2) * half_scale;
#endif
}

template <std::floating_point R>
TORCHOPS_INLINE R tanh(R x) {
#ifdef __CUDA_ARCH__
  return std::tanh(x);
#else
  R scale;
  const R fraction = detail::reduced_expm1(greater(-2 * magnitude(x), R{-40}), scale);
  const R expm1 = scale * fraction + (scale - 1);
  return std::copysign(expm1 / (expm1 + 2), x);
#endif
}

template <std::floating_point R>
TORCHOPS_INLINE R sigmoid(R x) {
#ifdef __CUDA_ARCH__
  return reciprocal(1 + exp(-x));
#else
  R scale;
  const R fraction = detail::reduced_expm1(detail::within_exponents(-x), scale);
  return reciprocal((fraction + 1) * scale + 1);
#endif
}

template <std::floating_point R>
TORCHOPS_INLINE R sqrt(R x) {
  return std::sqrt(x);
}

template <std::floating_point R>
TORCHOPS_INLINE R sin(R x) {
  return std::sin(x);
}

template <std::floating_point R>
TORCHOPS_INLINE R cos(R x) {
  return std::cos(x);
}

template <class S>
  requires std::floating_point<PartOf<S>>
TORCHOPS_INLINE S floor(const S& x) {
  return make_scalar<S>(std::floor(primal(x)));
}

template <class S>
TORCHOPS_INLINE S uniform_like(const S& /*x*/, double value) {
  return make_scalar<S>(constant<S>(value));
}

template <std::floating_point R>
TORCHOPS_INLINE R log(R x) {
#ifdef __CUDA_ARCH__
  return std::log(x);
#else
  using B = detail::Binary<R>;
  using Bits = typename B::Bits;
  // x = 2^exponent·m with m near one, and log m = 2 atanh((m − 1) / (m + 1)).
  const bool subnormal = x < std::numeric_limits<R>::min();
  const Bits bits = bit_cast<Bits>(subnormal ? x * R{0x1p54} : x);
  const Bits biased =
      (bits + bit_cast<Bits>(R{1}) - bit_cast<Bits>(static_cast<R>(0.70710678118654752))) >>
      B::mantissa;
  const R m = bit_cast<R>(bits - ((biased - B::bias) << B::mantissa));
  const R exponent = bit_cast<R>(bit_cast<Bits>(B::rounder) + biased) - (B::rounder + B::bias) -
                     (subnormal ? 54 : 0);
  const R s = (m - 1) / (m + 1);
  R series = 0;
  TORCHOPS_UNROLL
  for (int k = B::wide ? 21 : 9; k > 1; k -= 2) series = (series + R{2} / k) * (s * s);
  const R result = exponent * B::ln2_high + (2 * s + (s * series + exponent * B::ln2_low));
  const R special = x == 0 ? -infinity<R>() : x > 0 ? x : std::numeric_limits<R>::quiet_NaN();
  return (x > 0) & (x < infinity<R>()) ? result : special;
#endif
}

template <class T>
TORCHOPS_INLINE Dual<T> log(const Dual<T>& x) {
  return {log(x.value), x.tangent / x.value};
}

template <class T>
TORCHOPS_INLINE Dual<T> reciprocal(const Dual<T>& x) {
  const T y = reciprocal(x.value);
  return {y, -(x.tangent * y) * y};
}

template <class T>
TORCHOPS_INLINE Dual<T> exp(const Dual<T>& x) {
  const T y = exp(x.value);
  return {y, y * x.tangent};
}

template <class T>
TORCHOPS_INLINE Dual<T> tanh(const Dual<T>& x) {
  const T y = tanh(x.value);
  return {y, (1 - y * y) * x.tangent};
}

template <class T>
TORCHOPS_INLINE Dual<T> sigmoid(const Dual<T>& x) {
  // From the smaller of y and 1 − y, which keeps the tails' slopes accurate.
  const T tail = sigmoid(-magnitude(x.value));
  return {x.value < 0 ? tail : 1 - tail, tail * (1 - tail) * x.tangent};
}

template <class T>
TORCHOPS_INLINE Dual<T> sqrt(const Dual<T>& x) {
  const T y = sqrt(x.value);
  return {y, x.tangent * reciprocal(y + y)};
}

template <class T>
TORCHOPS_INLINE Dual<T> sin(const Dual<T>& x) {
  return {sin(x.value), cos(x.value) * x.tangent};
}

template <class T>
TORCHOPS_INLINE Dual<T> cos(const Dual<T>& x) {
  return {cos(x.value), -sin(x.value) * x.tangent};
}

}  // namespace torchops
