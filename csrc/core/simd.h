// Explicit SIMD vectors, for the small matrix products that no compiler finds by itself.
#pragma once

#include "core/dual.h"

namespace torchops {

template <class R, int Bytes>
struct Simd {
  static constexpr int lanes = Bytes / sizeof(R);
  using Lane = std::conditional_t<sizeof(R) == 8, int64_t, int32_t>;
  // NOLINTBEGIN(modernize-use-using): GCC drops these attributes from an alias.
  typedef R Vector __attribute__((vector_size(Bytes)));
  typedef Lane Mask __attribute__((vector_size(Bytes)));
  // NOLINTEND(modernize-use-using)

  static TORCHOPS_INLINE Vector load(const R* data) {
    Vector x;
    memcpy(&x, data, Bytes);
    return x;
  }

  static TORCHOPS_INLINE void store(R* data, const Vector& x) { memcpy(data, &x, Bytes); }

  // The first `count` elements, and zeros in the other lanes. It reads a whole vector.
  static TORCHOPS_INLINE Vector load_first(const R* data, int count) {
    Mask lane;
    TORCHOPS_UNROLL
    for (int i = 0; i < lanes; ++i) lane[i] = i;
    const Mask kept = (lane - count) >> (8 * sizeof(R) - 1);
    return bit_cast<Vector>(bit_cast<Mask>(load(data)) & kept);
  }

  static TORCHOPS_INLINE R sum(const Vector& x) {
    if constexpr (lanes == 2) {
      return x[0] + x[1];
    } else {
      using Narrower = Simd<R, Bytes / 2>;
      typename Narrower::Vector halves[2];
      memcpy(halves, &x, Bytes);
      return Narrower::sum(halves[0] + halves[1]);
    }
  }

  // Joins N elements, a multiple of the lanes, by an operation on vectors and on reals.
  template <int N, class Operation>
  static TORCHOPS_INLINE R fold(const R* data, const Operation& operation) {
    Vector parts[N / lanes];
    TORCHOPS_UNROLL
    for (int n = 0; n < N / lanes; ++n) parts[n] = load(data + n * lanes);
    const auto halve = [&](auto& items, auto count) __attribute__((always_inline)) {
      TORCHOPS_UNROLL
      for (int n = count - 1; n > 0; --n)
        items[(n - 1) / 2] = operation(items[(n - 1) / 2], items[n]);
    };
    halve(parts, N / lanes);
    R reals[lanes];
    store(reals, parts[0]);
    halve(reals, lanes);
    return reals[0];
  }

  // sums[i] += Σ_step a[i·a_row + step·a_step] · (the vector at b + step·b_step)
  template <int Rows>
  static TORCHOPS_INLINE void multiply_add(const R* a, int64_t a_row, int64_t a_step, const R* b,
                                           int64_t b_step, int64_t steps, Vector (&sums)[Rows]) {
    for (int64_t step = 0; step < steps; ++step, a += a_step, b += b_step) {
      const Vector factor = load(b);
      TORCHOPS_UNROLL
      for (int i = 0; i < Rows; ++i) sums[i] += a[i * a_row] * factor;
    }
  }
};

}  // namespace torchops
