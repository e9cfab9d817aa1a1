// The formulas of Darknet's element-wise layers.
#pragma once

#include "core/pointwise.h"

namespace torchops {

// act(x·scale + bias), where the scale may be absent.
struct Affine : ActivatingFormula<Parts<1>, Parts<1, 1>> {
  static constexpr bool scales_input = true;
  double absent_scale;  // added to the scale, which reads as zero if it is absent

  TORCHOPS_ARGUMENT { return x[0] * (p[0] + constant<S>(absent_scale)) + p[1]; }
  TORCHOPS_FORWARD { y[0] = activated(argument(x, p)); }
  TORCHOPS_BACKWARD {
    gp[1] = gy[0] * activated.slope(argument(x, p));
    gp[0] = gp[1] * x[0];
    gx[0] = gp[1] * (p[0] + constant<S>(absent_scale));
  }
};

// act(x·gate), with a gate for each channel.
struct Gated : ActivatingFormula<Parts<1>, Parts<1>> {
  static constexpr bool scales_input = true;

  TORCHOPS_ARGUMENT { return x[0] * p[0]; }
  TORCHOPS_FORWARD { y[0] = activated(argument(x, p)); }
  TORCHOPS_BACKWARD {
    const S grad = gy[0] * activated.slope(argument(x, p));
    gx[0] = grad * p[0];
    gp[0] = grad * x[0];
  }
};

struct ActivatedProduct : ActivatingFormula<Parts<1, 1>> {
  TORCHOPS_ARGUMENT { return x[0] * x[1]; }
  TORCHOPS_FORWARD { y[0] = activated(argument(x, p)); }
  TORCHOPS_BACKWARD {
    const S grad = gy[0] * activated.slope(argument(x, p));
    gx[0] = grad * x[1];
    gx[1] = grad * x[0];
  }
};

// The three terms share the first one's gradient.
struct ActivatedSum : ActivatingFormula<Parts<1, 1, 1>> {
  static constexpr int differentiated = 1;

  TORCHOPS_ARGUMENT { return x[0] + x[1] + x[2]; }
  TORCHOPS_FORWARD { y[0] = activated(argument(x, p)); }
  TORCHOPS_BACKWARD { gx[0] = gy[0] * activated.slope(argument(x, p)); }
};

// Each term has its own gradient, since the second may have fewer channels.
struct PaddedSum : ActivatingFormula<Parts<1, 1>> {
  TORCHOPS_ARGUMENT { return x[0] + x[1]; }
  TORCHOPS_FORWARD { y[0] = activated(argument(x, p)); }
  TORCHOPS_BACKWARD { gx[0] = gx[1] = gy[0] * activated.slope(argument(x, p)); }
};

struct ActivateMultiply : ActivatingFormula<Parts<1, 1>> {
  TORCHOPS_ARGUMENT { return x[0]; }
  TORCHOPS_FORWARD { y[0] = activated(x[0]) * x[1]; }
  TORCHOPS_BACKWARD {
    gx[0] = gy[0] * x[1] * activated.slope(x[0]);
    gx[1] = gy[0] * activated(x[0]);
  }
};

struct SumOfProducts : Formula<Parts<1, 1, 1, 1>> {
  TORCHOPS_FORWARD { y[0] = x[0] * x[1] + x[2] * x[3]; }
  TORCHOPS_BACKWARD {
    TORCHOPS_UNROLL
    for (int n = 0; n < 4; ++n) gx[n] = gy[0] * x[n ^ 1];
  }
};

// x is a, b and s.
struct WeightedSum : Formula<Parts<1, 1, 1>> {
  bool has_b;

  TORCHOPS_FORWARD {
    const S first = x[2] * x[0];
    y[0] = either(has_b, first + (1 - x[2]) * x[1], first);
  }
  TORCHOPS_BACKWARD {
    gx[0] = gy[0] * x[2];
    gx[1] = gy[0] * (1 - x[2]);
    gx[2] = gy[0] * (x[0] - x[1]);
  }
};

// Linear but for beta, so it is its own backward.
struct ScaleAdd : Formula<Parts<1>> {
  static constexpr int differentiated = 0;
  double alpha, beta;

  TORCHOPS_FORWARD { y[0] = constant<S>(alpha) * x[0] + constant<S>(beta); }
};

struct Suppress : Formula<Parts<1>> {
  double limit;  // not negative, nor NaN

  template <class S>
  TORCHOPS_INLINE auto kept(const S& x) const {
    return !(magnitude(primal(x)) < constant<S>(limit));
  }
  TORCHOPS_FORWARD { y[0] = select_or(kept(x[0]), x[0], 0); }
  TORCHOPS_BACKWARD {
#ifndef __CUDA_ARCH__
    // GCC turns any comparison into a masked load of the gradient, which AMD's processors cannot
    // start until x has arrived. Magnitudes are in the order of their bits, with NaN last.
    if constexpr (!kIsDual<S>) {
      using Bits = std::make_signed_t<typename detail::Binary<S>::Bits>;
      const Bits below = bit_cast<Bits>(magnitude(x[0])) - bit_cast<Bits>(constant<S>(limit));
      gx[0] = bit_cast<S>(bit_cast<Bits>(gy[0]) & ~(below >> (8 * sizeof(S) - 1)));
      return;
    }
#endif
    gx[0] = select_or(kept(x[0]), gy[0], 0);
  }
};

struct MaskFill : Formula<Parts<1, 1>> {
  static constexpr int differentiated = 1;
  double mask_value, value;

  TORCHOPS_FORWARD { y[0] = select_or(primal(x[1]) != constant<S>(mask_value), x[0], value); }
  TORCHOPS_BACKWARD { gx[0] = select_or(primal(x[1]) != constant<S>(mask_value), gy[0], 0); }
};

// The errors map the prediction and the truth to the error and Darknet's delta.
using ErrorFormula = Formula<Parts<1, 1>, Parts<1, 1>>;

struct L2Error : ErrorFormula {
  TORCHOPS_FORWARD {
    y[1] = x[1] - x[0];
    y[0] = y[1] * y[1];
  }
  TORCHOPS_BACKWARD {
    gx[1] = constant<S>(2) * (x[1] - x[0]) * gy[0] + gy[1];
    gx[0] = -gx[1];
  }
};

struct SmoothL1Error : ErrorFormula {
  TORCHOPS_FORWARD {
    const S residual = x[1] - x[0];
    y[1] = activations::clamped(residual, -1, 1).value;
    y[0] = y[1] * (residual + (residual - y[1]));
  }
  TORCHOPS_BACKWARD {
    const Sloped<S> delta = activations::clamped(x[1] - x[0], -1, 1);
    gx[1] = constant<S>(2) * delta.value * gy[0] + delta.slope * gy[1];
    gx[0] = -gx[1];
  }
};

struct CrossEntropyError : ErrorFormula {
  TORCHOPS_FORWARD {
    y[0] = select_or(primal(x[1]) != 0, -log(select_or(primal(x[1]) != 0, x[0], 1)), 0);
    y[1] = x[1] - x[0];
  }
  TORCHOPS_BACKWARD {
    // Without a gradient for the error, a prediction of zero must not give 0/0.
    gx[0] =
        -select_or((primal(x[1]) != 0) & (primal(gy[0]) != 0), gy[0] * reciprocal(x[0]), 0) - gy[1];
    gx[1] = gy[1];
  }
};

// In two lists, which compile side by side.
#define TORCHOPS_ACTIVATING_LAYERS(Device)    \
  TORCHOPS_FORMULA(Device, Affine);           \
  TORCHOPS_FORMULA(Device, Gated);            \
  TORCHOPS_FORMULA(Device, ActivatedProduct); \
  TORCHOPS_FORMULA(Device, ActivatedSum);     \
  TORCHOPS_FORMULA(Device, PaddedSum);        \
  TORCHOPS_FORMULA(Device, ActivateMultiply)

#define TORCHOPS_PLAIN_LAYERS(Device)          \
  TORCHOPS_FORMULA(Device, SumOfProducts);     \
  TORCHOPS_FORMULA(Device, WeightedSum);       \
  TORCHOPS_FORMULA(Device, Suppress);          \
  TORCHOPS_FORMULA(Device, MaskFill);          \
  TORCHOPS_FORMULA(Device, L2Error);           \
  TORCHOPS_FORMULA(Device, SmoothL1Error);     \
  TORCHOPS_FORMULA(Device, CrossEntropyError); \
  template void run(Device, const MapSweep<FormulaMap<ScaleAdd, 0>>&)

}  // namespace torchops
