// The element-wise formulas of the LSTM family.
#pragma once

#include "core/lstm_cell.h"
#include "core/pointwise.h"

namespace torchops {

// x is the cell and then four gates; p is their biases, if any, and then the peepholes of i, f and
// o, if any. y is the next cell and the next hidden state.
template <class Inputs, class Parameters>
struct Gates : Formula<Inputs, Parts<1, 1>, Parameters> {
  static constexpr bool kBiased = Parameters::total >= 4;
  static constexpr bool kPeeping = Parameters::total == 7;
  double forget_bias;
  bool forget_first;  // PyTorch's order i, f, u, o; otherwise i, u, f, o

  template <class S>
  static TORCHOPS_INLINE S gate(const S* x, const S* p, int n) {
    if constexpr (kBiased) return x[1 + n] + p[n];
    return x[1 + n];
  }

  template <class S>
  static TORCHOPS_INLINE S peeping(const S& sum, const S* p, int n, const S& cell) {
    if constexpr (kPeeping) return sum + p[4 + n] * cell;
    return sum;
  }

  template <class S>
  TORCHOPS_INLINE CellUpdate<S> update_of(const S* x, const S* p) const {
    const S second = gate(x, p, 1);
    const S third = gate(x, p, 2);
    return CellUpdate<S>::from(
        peeping(gate(x, p, 0), p, 0, x[0]), either(forget_first, third, second),
        peeping(either(forget_first, second, third) + constant<S>(forget_bias), p, 1, x[0]));
  }

  TORCHOPS_FORWARD {
    y[0] = update_of(x, p).next_cell(x[0]);
    y[1] = CellOutput<S>::from(peeping(gate(x, p, 3), p, 2, y[0]), y[0]).next_hidden();
  }

  TORCHOPS_BACKWARD {
    const CellUpdate<S> update = update_of(x, p);
    const S next_cell = update.next_cell(x[0]);
    const auto output = CellOutput<S>::from(peeping(gate(x, p, 3), p, 2, next_cell), next_cell);
    const S grad_o = output.grad_o(gy[1]);
    auto grad = update.backward(x[0], peeping(gy[0] + output.grad_shown(gy[1]), p, 2, grad_o));
    gx[0] = peeping(peeping(grad.cell, p, 0, grad.i), p, 1, grad.f);
    gx[1] = grad.i;
    gx[2] = either(forget_first, grad.f, grad.u);
    gx[3] = either(forget_first, grad.u, grad.f);
    gx[4] = grad_o;
    TORCHOPS_UNROLL
    for (int n = 0; n < 4 && kBiased; ++n) gp[n] = gx[1 + n];
    if constexpr (kPeeping) {
      gp[4] = grad.i * x[0];
      gp[5] = grad.f * x[0];
      gp[6] = grad_o * next_cell;
    }
  }
};

using PackedGates = Gates<Parts<1, 4>, Parts<4>>;
using SeparateGates = Gates<Parts<1, 1, 1, 1, 1>, Parts<>>;
using PeepholeGates = Gates<Parts<1, 4>, Parts<4, 3>>;

// Moves four blocks of columns between one tensor and four.
struct MoveQuarters : SweepCounts<4, 0, 4, 0> {
  TORCHOPS_MAP {
    TORCHOPS_UNROLL
    for (int n = 0; n < 4; ++n) out[n] = in[n];
  }
};

#define TORCHOPS_GATES(Device)             \
  TORCHOPS_FORMULA(Device, PackedGates);   \
  TORCHOPS_FORMULA(Device, SeparateGates); \
  TORCHOPS_FORMULA(Device, PeepholeGates); \
  template void run(Device, const MapSweep<MoveQuarters>&)

}  // namespace torchops
