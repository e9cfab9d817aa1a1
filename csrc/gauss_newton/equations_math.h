// The Gauss-Newton sum and its derivative, one point at a time.
//
// A point's channels reduce to M = GᵀwG and m = Gᵀwd; it then adds JᵀMJ and Jᵀm to the equations.
// With S = grad_left + grad_leftᵀ, r = grad_right, Z = JS, A = ZJᵀ and a = Jr:
//   grad_J = MZ + m rᵀ     grad_G = w(Ag + ad)     grad_d = w g·a     grad_w = g·(Ag/2 + ad)
#pragma once

#include "core/math.h"
#include "gauss_newton/equations.h"

namespace torchops {

// A symmetric K×K matrix and a K-vector: (M, m) or (A, a).
template <class S, int K>
struct PointSystem {
  static constexpr int size = K * (K + 1) / 2 + K;
  S values[size];

  static TORCHOPS_INLINE constexpr int position(int k, int l) {
    return K + greater(k, l) * (greater(k, l) + 1) / 2 + lesser(k, l);
  }
  TORCHOPS_INLINE S& matrix(int k, int l) { return values[position(k, l)]; }
  TORCHOPS_INLINE const S& matrix(int k, int l) const { return values[position(k, l)]; }
  TORCHOPS_INLINE S& vector(int k) { return values[k]; }
  TORCHOPS_INLINE const S& vector(int k) const { return values[k]; }

  // Row k of the matrix times x, whose entries may be scalars or SIMD vectors.
  template <class X>
  TORCHOPS_INLINE X times(int k, const X (&x)[K]) const {
    X sum = matrix(k, 0) * x[0];
    TORCHOPS_UNROLL
    for (int l = 1; l < K; ++l) sum += matrix(k, l) * x[l];
    return sum;
  }
};

// Where the weight is zero, NaN and infinity read as zero. Finite values stay, since the weight's
// own gradient needs them.
template <class S>
TORCHOPS_INLINE bool is_read(const S& x, bool weighted) {
  return weighted | is_finite(x);
}

template <class S, int K>
struct Channel {
  S weight;
  S gradient[K];
  S difference;

  TORCHOPS_INLINE bool weighted() const { return primal(weight) != 0; }

  TORCHOPS_INLINE Channel masked() const {
    Channel result;
    result.weight = weight;
    TORCHOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      result.gradient[k] = zero_unless(is_read(gradient[k], weighted()), gradient[k]);
    }
    result.difference = zero_unless(is_read(difference, weighted()), difference);
    return result;
  }

  TORCHOPS_INLINE void add_to(PointSystem<S, K>& system) const {
    TORCHOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      const S scaled = weight * gradient[k];
      system.vector(k) += scaled * difference;
      TORCHOPS_UNROLL
      for (int l = 0; l <= k; ++l) system.matrix(k, l) += scaled * gradient[l];
    }
  }

  // The gradients of this channel's inputs, given (A, a).
  TORCHOPS_INLINE Channel backward(const PointSystem<S, K>& adjoint) const {
    const Channel read = masked();
    Channel grad;
    S along{};
    S quadratic{};
    TORCHOPS_UNROLL
    for (int k = 0; k < K; ++k) {
      const S pulled = adjoint.times(k, read.gradient);
      grad.gradient[k] = weight * (pulled + adjoint.vector(k) * read.difference);
      along += read.gradient[k] * adjoint.vector(k);
      quadratic += read.gradient[k] * pulled;
    }
    grad.difference = weight * along;
    grad.weight = PartOf<S>{0.5} * quadratic + along * read.difference;
    // Without weight these are zero even if (A, a) overflowed. Their tangents are not, unless the
    // input itself was masked.
    const auto kept = [&](const S& input) {
      return kIsDual<S> ? is_read(input, weighted()) : weighted();
    };
    TORCHOPS_UNROLL
    for (int k = 0; k < K; ++k) grad.gradient[k] = zero_unless(kept(gradient[k]), grad.gradient[k]);
    grad.difference = zero_unless(kept(difference), grad.difference);
    return grad;
  }
};

// Bit k says whether row k of a point's J has weight, given `weight` of its channel c. Without G,
// row k belongs to channel k alone.
template <class R>
TORCHOPS_INLINE int weighted_rows(const Equations& args, R weight, int c) {
  if (weight == 0) return 0;
  return args.channel_weights && args.gradient.value == nullptr ? 1 << c : -1;
}

// Entry (p, q) of the P×(P+1) matrix [S | r] of problem b, and zero outside it.
template <class R>
TORCHOPS_INLINE R backward_factor(const EquationsBackward& args, int64_t b, int p, int q) {
  const int count = args.parameters;
  if (p >= count || q > count) return 0;
  const auto* right = static_cast<const R*>(args.grad_right);
  if (q == count) return right == nullptr ? 0 : right[b * count + p];
  if (args.grad_left == nullptr) return 0;
  const R* left = static_cast<const R*>(args.grad_left) + b * count * count;
  return left[p * count + q] + left[q * count + p];
}

// Stores entry (p, q), p ≤ q ≤ P, of [left | right]; mirroring keeps `left` exactly symmetric.
template <class R>
TORCHOPS_INLINE void store_equation(const EquationsForward& args, int64_t b, int p, int q, R sum) {
  const int count = args.parameters;
  if (q == count) {
    static_cast<R*>(args.right)[b * count + p] = sum;
  } else {
    R* left = static_cast<R*>(args.left) + b * count * count;
    left[p * count + q] = sum;
    left[q * count + p] = sum;
  }
}

}  // namespace torchops
