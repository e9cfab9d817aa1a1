// Turns an element-wise formula into the maps of its forward pass and its two backward passes.
//
// A formula derives from Formula, and defines these for any scalar S:
//   TORCHOPS_FORWARD     from the inputs x and the parameters p, the outputs y
//   TORCHOPS_BACKWARD    from these and the gradients gy, the gradients gx and gp
//   TORCHOPS_ARGUMENT    if it is activating, what it will pass to `activated`
#pragma once

#include "core/sweep.h"

#define TORCHOPS_FORWARD                                                \
  template <class S, class Activation>                                  \
  TORCHOPS_INLINE void forward(const S* x, [[maybe_unused]] const S* p, \
                               [[maybe_unused]] const Activation& activated, S* y) const
#define TORCHOPS_BACKWARD                                                                         \
  template <class S, class Activation>                                                            \
  TORCHOPS_INLINE void backward(const S* x, [[maybe_unused]] const S* p,                          \
                                [[maybe_unused]] const Activation& activated, const S* gy, S* gx, \
                                [[maybe_unused]] S* gp) const
#define TORCHOPS_ARGUMENT \
  template <class S>      \
  TORCHOPS_INLINE S argument(const S* x, [[maybe_unused]] const S* p) const

namespace torchops {

// How many blocks of channels, side by side, each tensor of a list has.
template <int... Counts>
struct Parts {
  static constexpr int tensors = sizeof...(Counts);
  static constexpr int total = (0 + ... + Counts);
  static constexpr std::array<int, tensors> counts{Counts...};

  static TORCHOPS_INLINE constexpr int count(int tensor) {
    int result = 1;
    int next = 0;
    ((result = tensor == next++ ? Counts : result), ...);
    return result;
  }

  // The count of the tensor that block `block` belongs to.
  static TORCHOPS_INLINE constexpr int of(int block) {
    int result = 1;
    int start = 0;
    ((result = block >= start ? Counts : result, start += Counts), ...);
    return result;
  }
};

template <class InputParts, class OutputParts = Parts<1>, class ParameterParts = Parts<>,
          bool Activating = false>
struct Formula {
  using Inputs = InputParts;
  using Outputs = OutputParts;
  using Parameters = ParameterParts;
  static constexpr bool activating = Activating;
  // Whether the gradient of its one input depends on that input only through the activation.
  static constexpr bool scales_input = false;
  // How many of the tensors, from the first, the backward has a gradient for.
  static constexpr int differentiated = Inputs::tensors + Parameters::tensors;
};

template <class InputParts, class ParameterParts = Parts<>>
struct ActivatingFormula : Formula<InputParts, Parts<1>, ParameterParts, true> {
  Activation activation;
};

// Pass 0 maps x to y. Pass 1 maps (x, gy) to gx, and sums gp. Pass 2 maps (x, gy, tangent of x) to
// the tangents of (gx, y), with the tangents of p after p, and sums the tangent of gp.
template <class F, int Pass>
struct FormulaMap : F {
  static constexpr int kX = F::Inputs::total, kY = F::Outputs::total, kP = F::Parameters::total;
  static constexpr int inputs = Pass == 0 ? kX : Pass == 1 ? kX + kY : 2 * kX + kY;
  static constexpr int parameters = Pass == 2 ? 2 * kP : kP;
  static constexpr int outputs = Pass == 0 ? kY : Pass == 1 ? kX : kX + kY;
  static constexpr int sums = Pass == 0 ? 0 : kP;
  static constexpr int order = F::activating ? Pass : kNoActivation;
  static constexpr bool prepares = false;

  static TORCHOPS_INLINE constexpr int input_parts(int n) {
    return n >= kX && n < kX + kY ? F::Outputs::of(n - kX) : F::Inputs::of(n % (kX + kY));
  }
  static TORCHOPS_INLINE constexpr int output_parts(int n) {
    return input_parts(Pass == 0 ? kX + n : n);
  }

  TORCHOPS_MAP {
    if constexpr (Pass == 0) {
      F::forward(in, p, activated, out);
    } else if constexpr (Pass == 1) {
      F::backward(in, p, activated, in + kX, out, terms);
    } else {
      Dual<R> x[kX], gx[kX] = {}, y[kY], gy[kY], q[slots(kP)], gp[slots(kP)];
      TORCHOPS_UNROLL
      for (int n = 0; n < kX; ++n) x[n] = {in[n], in[kX + kY + n]};
      TORCHOPS_UNROLL
      for (int n = 0; n < kY; ++n) gy[n] = {in[kX + n], 0};
      TORCHOPS_UNROLL
      for (int n = 0; n < kP; ++n) q[n] = {p[n], p[kP + n]};
      F::forward(x, q, activated, y);
      F::backward(x, q, activated, gy, gx, gp);
      TORCHOPS_UNROLL
      for (int n = 0; n < kX; ++n) out[n] = gx[n].tangent;
      TORCHOPS_UNROLL
      for (int n = 0; n < kY; ++n) out[kX + n] = y[n].tangent;
      TORCHOPS_UNROLL
      for (int n = 0; n < kP; ++n) terms[n] = gp[n].tangent;
    }
  }

  template <class R, int N>
  TORCHOPS_INLINE void finish(const Sweep& sweep, int64_t channel, const R (&totals)[N]) const {
    sweep.store_sums(channel, totals);
  }
};

// Compiles a formula's kernels, in a file that includes sweep_cpu.h or sweep_cuda.cuh.
#define TORCHOPS_FORMULA(Device, F)                             \
  template void run(Device, const MapSweep<FormulaMap<F, 0>>&); \
  template void run(Device, const MapSweep<FormulaMap<F, 1>>&); \
  template void run(Device, const MapSweep<FormulaMap<F, 2>>&)

}  // namespace torchops
