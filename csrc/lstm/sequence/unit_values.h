// A few neighbouring units of a row, as one scalar of the stages' formulas.
#pragma once

#include "core/math.h"

#ifndef __CUDACC__
#include "core/cpu.h"
#endif

namespace torchops {

template <int V>
struct Floats {
  float at[V];

  Floats() = default;
  TORCHOPS_INLINE Floats(float x) {  // NOLINT(google-explicit-constructor)
    TORCHOPS_UNROLL
    for (int v = 0; v < V; ++v) at[v] = x;
  }

  template <class Value>
  static TORCHOPS_INLINE Floats of(const Value& value) {
    Floats result;
#ifdef __CUDACC__
    TORCHOPS_UNROLL
#else
    TORCHOPS_SIMD
#endif
    for (int v = 0; v < V; ++v) result.at[v] = value(v);
    return result;
  }

  friend TORCHOPS_INLINE Floats operator+(const Floats& a, const Floats& b) {
    return of([&](int v) { return a.at[v] + b.at[v]; });
  }
  friend TORCHOPS_INLINE Floats operator-(const Floats& a, const Floats& b) {
    return of([&](int v) { return a.at[v] - b.at[v]; });
  }
  friend TORCHOPS_INLINE Floats operator*(const Floats& a, const Floats& b) {
    return of([&](int v) { return a.at[v] * b.at[v]; });
  }
  TORCHOPS_INLINE Floats& operator+=(const Floats& b) { return *this = *this + b; }
};

template <int V>
TORCHOPS_INLINE Floats<V> sigmoid(const Floats<V>& x) {
  return Floats<V>::of([&](int v) { return sigmoid(x.at[v]); });
}

template <int V>
TORCHOPS_INLINE Floats<V> tanh(const Floats<V>& x) {
  return Floats<V>::of([&](int v) { return tanh(x.at[v]); });
}

template <int V>
TORCHOPS_INLINE Floats<V> either(bool first, const Floats<V>& a, const Floats<V>& b) {
  return Floats<V>::of([&](int v) { return either(first, a.at[v], b.at[v]); });
}

template <int V>
using UnitValues = std::conditional_t<V == 1, float, Floats<V>>;

template <class Kind, int V>
struct PackedKind : Kind {
  using R = UnitValues<V>;
  using S = std::conditional_t<V == 1, typename Kind::S, R>;
};

}  // namespace torchops
