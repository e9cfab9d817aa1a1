// The exponential of a twist (u, ω), in float64, and its derivative. With W = [ω]ₓ and θ = |ω|:
//   rotation = I + aW + bW²      translation = (I + bW + cW²)u
//   a = sin θ / θ      b = (1 − cos θ) / θ²      c = (θ − sin θ) / θ³
#pragma once

#include "core/math.h"
#include "gauss_newton/se3.h"

namespace torchops {

template <class S>
struct Vector3 {
  S at[3];

  TORCHOPS_INLINE const S& operator[](int i) const { return at[i % 3]; }
  TORCHOPS_INLINE S dot(const Vector3& v) const {
    return at[0] * v[0] + at[1] * v[1] + at[2] * v[2];
  }
  TORCHOPS_INLINE Vector3 cross(const Vector3& v) const {
    return {
        {at[1] * v[2] - at[2] * v[1], at[2] * v[0] - at[0] * v[2], at[0] * v[1] - at[1] * v[0]}};
  }
};

// f[n] = Σₖ (−θ²)ᵏ / (2k + n)!, so that a, b and c are f[1], f[2] and f[3].
template <class S>
struct Se3Coefficients {
  S f[6];

  TORCHOPS_INLINE explicit Se3Coefficients(const S& squared) {
    if (primal(squared) < kSeriesLimit) {
      f[4] = series<4>(squared);
      f[5] = series<5>(squared);
      f[3] = 1.0 / 6 - squared * f[5];
      f[2] = 0.5 - squared * f[4];
      f[1] = 1.0 - squared * f[3];
    } else {
      const S angle = sqrt(squared);
      const S inverse = reciprocal(squared);
      f[1] = sin(angle) * reciprocal(angle);
      f[2] = (1.0 - cos(angle)) * inverse;
      f[3] = (1.0 - f[1]) * inverse;
      f[4] = (0.5 - f[2]) * inverse;
      f[5] = (1.0 / 6 - f[3]) * inverse;
    }
  }

  // Twice the derivative of f[n] by θ².
  TORCHOPS_INLINE S slope(int n) const { return static_cast<double>(n) * f[n + 2] - f[n + 1]; }

  template <int N, int Terms = kSeriesTerms - 2>
  static TORCHOPS_INLINE S series(const S& squared) {
    constexpr double first = inverse_factorial(N);
    if constexpr (Terms == 1) {
      return make_scalar<S>(first);
    } else {
      return first - squared * series<N + 2, Terms - 1>(squared);
    }
  }
};

template <class S>
struct Se3Formula {
  Se3Exp args;

  TORCHOPS_INLINE void operator()(int64_t item) const {
    Vector3<S> u;
    Vector3<S> omega;
    TORCHOPS_UNROLL
    for (int i = 0; i < 3; ++i) {
      u.at[i] = read_as<S>(args.twist, args.dtype, item * 6 + i);
      omega.at[i] = read_as<S>(args.twist, args.dtype, item * 6 + 3 + i);
    }
    const Se3Coefficients<S> coefficients(omega.dot(omega));
    if (args.pose != nullptr) forward(item, u, omega, coefficients.f);
    if (args.grad_twist != nullptr) backward(item, u, omega, coefficients);
  }

  TORCHOPS_INLINE void forward(int64_t item, const Vector3<S>& u, const Vector3<S>& omega,
                               const S (&f)[6]) const {
    const Vector3<S> once = omega.cross(u);
    const Vector3<S> twice = omega.cross(once);
    S pose[16] = {};
    pose[15] = make_scalar<S>(1);
    TORCHOPS_UNROLL
    for (int i = 0; i < 3; ++i) {
      const int j = (i + 1) % 3;
      pose[5 * i] = 1.0 - f[2] * (omega[j] * omega[j] + omega[i + 2] * omega[i + 2]);
      pose[4 * i + j] = f[2] * omega[i] * omega[j] - f[1] * omega[i + 2];
      pose[4 * j + i] = f[2] * omega[i] * omega[j] + f[1] * omega[i + 2];
      pose[4 * i + 3] = u[i] + f[2] * once[i] + f[3] * twice[i];
    }
    with_storage_of([&](auto* target) { store(target + item * 16, pose); }, args.pose);
  }

  TORCHOPS_INLINE void backward(int64_t item, const Vector3<S>& u, const Vector3<S>& omega,
                                const Se3Coefficients<S>& coefficients) const {
    const auto grad = [&](int i, int j) {
      return load_as<double>(args.grad_pose, args.dtype, item * 16 + 4 * (i % 3) + j);
    };
    Vector3<S> pull;       // the translation's gradient
    Vector3<S> skew;       // the derivative by ω of the rotation's gradient times W,
    Vector3<S> symmetric;  // and times W²
    const double trace = grad(0, 0) + grad(1, 1) + grad(2, 2);
    TORCHOPS_UNROLL
    for (int i = 0; i < 3; ++i) {
      pull.at[i] = make_scalar<S>(grad(i, 3));
      skew.at[i] = make_scalar<S>(grad(i + 2, (i + 1) % 3) - grad(i + 1, (i + 2) % 3));
      symmetric.at[i] = -2 * trace * omega[i];
      TORCHOPS_UNROLL
      for (int j = 0; j < 3; ++j) symmetric.at[i] += (grad(i, j) + grad(j, i)) * omega[j];
    }
    const S(&f)[6] = coefficients.f;
    const Vector3<S> once = omega.cross(pull);
    const Vector3<S> twice = omega.cross(once);
    const Vector3<S> lever = u.cross(pull);
    const S through_angle =
        coefficients.slope(1) * omega.dot(skew) +
        coefficients.slope(2) * (0.5 * omega.dot(symmetric) + omega.dot(lever)) +
        coefficients.slope(3) * u.dot(twice);
    TORCHOPS_UNROLL
    for (int i = 0; i < 3; ++i) {
      const S grad_u = pull[i] - f[2] * once[i] + f[3] * twice[i];
      const S grad_omega =
          f[1] * skew[i] + f[2] * (symmetric[i] + lever[i]) + through_angle * omega[i] +
          f[3] * (pull[i] * omega.dot(u) + u[i] * omega.dot(pull) - 2.0 * omega[i] * u.dot(pull));
      store_as(args.grad_twist, args.dtype, item * 6 + i, leading(grad_u));
      store_as(args.grad_twist, args.dtype, item * 6 + 3 + i, leading(grad_omega));
    }
  }

  // Whole poses are stored with their type known, so that a GPU thread writes 16 bytes at a time.
  template <class Body>
  TORCHOPS_INLINE void with_storage_of(const Body& body, void* data) const {
    if (args.dtype == DType::float32) return body(static_cast<float*>(data));
    if (args.dtype == DType::float64) return body(static_cast<double*>(data));
    if (args.dtype == DType::float16) return body(static_cast<Half*>(data));
    body(static_cast<BFloat16*>(data));
  }
};

}  // namespace torchops
