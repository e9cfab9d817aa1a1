// Darknet's activation functions, each written once: for reals, dual numbers and whole tensors.
#pragma once

#include <array>

#include "core/math.h"

namespace torchops {

enum class Activation : uint8_t {
  linear,
  relu,
  leaky,
  relie,
  ramp,
  relu6,
  hardtan,
  logistic,
  loggy,
  tanh,
  swish,
  mish,
  hard_mish,
  gelu,
  elu,
  selu,
  plse,
  lhtan,
  stair
};

[[maybe_unused]] constexpr std::array kActivationNames{
    "linear", "relu", "leaky",     "relie", "ramp", "relu6", "hardtan", "logistic", "loggy", "tanh",
    "swish",  "mish", "hard_mish", "gelu",  "elu",  "selu",  "plse",    "lhtan",    "stair"};

template <class S>
struct Sloped {
  S value, slope;
};

// Conditions are written so that NaN takes the branch that returns it.
namespace activations {

// A line that continues a function, where `condition` holds.
template <class Condition, class S>
TORCHOPS_INLINE Sloped<S> line_where(const Condition& condition, const S& x, double slope,
                                     double intercept, const Sloped<S>& otherwise) {
  const S value = slope == 0 ? select_or(!condition, otherwise.value, intercept)
                             : select(condition, constant<S>(slope) * x + constant<S>(intercept),
                                      otherwise.value);
  return {value, select_or(!condition, otherwise.slope, slope)};
}

template <class S>
TORCHOPS_INLINE Sloped<S> line(const S& x, double slope = 1, double intercept = 0) {
  return {constant<S>(slope) * x + constant<S>(intercept), uniform_like(x, slope)};
}

template <class S>
TORCHOPS_INLINE Sloped<S> identity(const S& x) {
  return {x, uniform_like(x, 1)};
}

template <class S>
TORCHOPS_INLINE Sloped<S> rectified(const S& x, double slope) {
  return line_where(primal(x) <= 0, x, slope, 0, identity(x));
}

template <class S>
TORCHOPS_INLINE Sloped<S> clamped(const S& x, double low, double high) {
  return line_where(primal(x) <= constant<S>(low), x, 0, low,
                    line_where(primal(x) >= constant<S>(high), x, 0, high, identity(x)));
}

template <class S>
TORCHOPS_INLINE Sloped<S> logistic(const S& x) {
  const S y = sigmoid(x);
  return {y, y * (1 - y)};
}

template <class S>
TORCHOPS_INLINE Sloped<S> swish(const S& x) {
  const Sloped<S> gate = logistic(x);
  return {x * gate.value, gate.value + x * gate.slope};
}

// With n = eˣ, tanh(softplus x) = n(n + 2) / (n(n + 2) + 2), which rounds to one from x = 20 on.
template <class S>
TORCHOPS_INLINE Sloped<S> mish(const S& x) {
  const S capped = select_or(!(primal(x) > 20), x, 20);
  const S n = exp(capped);
  const S product = n * (n + 2);
  const S inverse = reciprocal(product + 2);
  const S gate = product * inverse;
  // x is the last factor, since 4x overflows for the lowest finite values.
  return {x * gate, gate + capped * (constant<S>(4) * ((product - n) * inverse) * inverse)};
}

template <class S>
TORCHOPS_INLINE Sloped<S> gelu(const S& x) {
  const S capped = clamped(x, -30, 30).value;  // so that the cube cannot overflow
  const S square = constant<S>(0.044715) * capped * capped;
  const auto scale = constant<S>(1.5957691216057308);  // 2·sqrt(2/π), as (1 + tanh z)/2 = σ(2z)
  const S z = scale * capped * (square + 1);
  const S gate = sigmoid(z);
  // σ(−z), and not 1 − σ(z), whose rounding the large factors would magnify.
  return {x * gate, gate + scale * capped * gate * sigmoid(-z) * (constant<S>(3) * square + 1)};
}

template <class S>
TORCHOPS_INLINE Sloped<S> exponential(const S& x, double scale, double alpha) {
  const auto positive = primal(x) > 0;
  const S growth = exp(select_or(!positive, x, 0));
  const auto factor = constant<S>(scale * alpha);
  return line_where(positive, x, scale, 0,
                    Sloped<S>{factor * (growth - constant<S>(1)), factor * growth});
}

template <class S>
TORCHOPS_INLINE Sloped<S> stair(const S& x) {
  const S step = floor(x);
  const S half = floor(constant<S>(0.5) * x);
  const auto odd = primal(step) != primal(half + half);
  return {select(odd, x - step + half, half), select_or(odd, uniform_like(x, 1), 0)};
}

}  // namespace activations

// Calls body(function), where function(x) gives an activation's value and slope. The choice is
// thus made outside the loops in `body`. This one knows only the smooth activations of real
// networks, which kernels compile into their loops, and returns false for any other.
template <class Body>
TORCHOPS_INLINE bool with_common_curve(Activation kind, const Body& body) {
  using namespace activations;  // NOLINT(google-build-using-namespace)
  if (kind == Activation::mish) {
    body([](const auto& x) { return mish(x); });
  } else if (kind == Activation::swish) {
    body([](const auto& x) { return swish(x); });
  } else if (kind == Activation::logistic) {
    body([](const auto& x) { return logistic(x); });
  } else if (kind == Activation::tanh) {
    body([](const auto& x) {
      const auto y = tanh(x);
      return Sloped<std::decay_t<decltype(x)>>{y, 1 - y * y};
    });
  } else {
    return false;
  }
  return true;
}

// The same for every activation.
template <class Body>
TORCHOPS_INLINE void with_activation(Activation kind, const Body& body) {
  using namespace activations;  // NOLINT(google-build-using-namespace)
  switch (kind) {
    case Activation::linear:
      return body([](const auto& x) { return identity(x); });
    case Activation::relu:
      return body([](const auto& x) { return rectified(x, 0); });
    case Activation::leaky:
      return body([](const auto& x) { return rectified(x, 0.1); });
    case Activation::relie:
      return body([](const auto& x) { return rectified(x, 0.01); });
    case Activation::ramp:
      return body(
          [](const auto& x) { return line_where(primal(x) <= 0, x, 0.1, 0, line(x, 1.1)); });
    case Activation::relu6:
      return body([](const auto& x) { return clamped(x, 0, 6); });
    case Activation::hardtan:
      return body([](const auto& x) { return clamped(x, -1, 1); });
    case Activation::logistic:
    case Activation::swish:
    case Activation::mish:
    case Activation::tanh:
      return static_cast<void>(with_common_curve(kind, body));
    case Activation::gelu:
      return body([](const auto& x) { return gelu(x); });
    case Activation::elu:
      return body([](const auto& x) { return exponential(x, 1, 1); });
    case Activation::selu:
      return body([](const auto& x) { return exponential(x, 1.0507, 1.6732); });
    case Activation::stair:
      return body([](const auto& x) { return stair(x); });
    case Activation::loggy:
      return body([](const auto& x) {
        const auto y = logistic(x);
        return decltype(y){y.value + y.value + -1, y.slope + y.slope};
      });
    case Activation::hard_mish:
      return body([](const auto& x) {
        using S = std::decay_t<decltype(x)>;
        const S inside = clamped(x, -2, 0).value;
        const Sloped<S> parabola{constant<S>(0.5) * inside * (inside + 2), inside + 1};
        return line_where(primal(x) > 0, x, 1, 0, line_where(primal(x) <= -2, x, 0, 0, parabola));
      });
    case Activation::plse:
      return body([](const auto& x) {
        return line_where(primal(x) < -4, x, 0.01, 0.04,
                          line_where(primal(x) > 4, x, 0.01, 0.96, line(x, 0.125, 0.5)));
      });
    case Activation::lhtan:
      return body([](const auto& x) {
        return line_where(primal(x) < 0, x, 0.001, 0,
                          line_where(primal(x) > 1, x, 0.001, 0.999, identity(x)));
      });
  }
}

// An activation and its first two derivatives at one real argument. Formulas call it with that
// same argument, which may be dual.
template <class R>
struct Activated {
  R derivatives[3];

  template <int Order, class Function>
  static TORCHOPS_INLINE Activated of(const Function& function, R x) {
    const auto y = function(make_scalar<std::conditional_t<Order == 2, Dual<R>, R>>(x, 1));
    return {{primal(y.value), primal(y.slope), leading(y.slope)}};
  }

  template <class S>
  TORCHOPS_INLINE S operator()(const S& x) const {
    return make_scalar<S>(derivatives[0], derivatives[1] * leading(x));
  }

  template <class S>
  TORCHOPS_INLINE S slope(const S& x) const {
    return make_scalar<S>(derivatives[1], derivatives[2] * leading(x));
  }
};

}  // namespace torchops
