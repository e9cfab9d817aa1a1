// Turns an element-wise formula into the maps of its forward pass and its two backward passes.
//
// A formula derives from Formula, and has, for any scalar S:
//   forward(x, p, activated, y)                  inputs x and parameters p to outputs y
//   backward(x, p, activated, gy, gx, gp)        the gradients of x and p from those of y
//   activation and argument(x, p)                if it is Activating
#pragma once

#include "core/sweep.h"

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

  static TORCHOPS_INLINE constexpr int input_parts(int n) {
    return n >= kX && n < kX + kY ? F::Outputs::of(n - kX) : F::Inputs::of(n % (kX + kY));
  }
  static TORCHOPS_INLINE constexpr int output_parts(int n) {
    return input_parts(Pass == 0 ? kX + n : n);
  }

  template <class R>
  TORCHOPS_INLINE void operator()(const R* in, const R* p, const Activated<R>& activated, R* out,
                                  R* terms) const {
    if constexpr (Pass == 0) {
      F::forward(in, p, activated, out);
    } else if constexpr (Pass == 1) {
      F::backward(in, p, activated, in + kX, out, terms);
    } else {
      Dual<R> x[kX], gx[kX], y[kY], gy[kY], q[slots(kP)], gp[slots(kP)];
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
