// The LSTM cell and its derivative, written once, for reals, dual numbers and whole tensors.
//   next_cell = σ(f)·cell + σ(i)·tanh(u)        next_hidden = σ(o)·tanh(shown)
// where `shown` is the next cell, perhaps normalised.
#pragma once

#include "core/math.h"

namespace torchops {

template <class S>
struct CellUpdate {
  S input, update, forget;  // after their activations

  static TORCHOPS_INLINE CellUpdate from(const S& i, const S& u, const S& f) {
    return {sigmoid(i), tanh(u), sigmoid(f)};
  }

  TORCHOPS_INLINE S next_cell(const S& cell) const { return forget * cell + input * update; }

  struct Gradients {
    S i, u, f, cell;
  };

  TORCHOPS_INLINE Gradients backward(const S& cell, const S& grad_next_cell) const {
    const S through_input = grad_next_cell * input;
    const S through_forget = grad_next_cell * forget;
    return {through_input * update * (1 - input), through_input * (1 - update * update),
            through_forget * (1 - forget) * cell, through_forget};
  }
};

template <class S>
struct CellOutput {
  S output, squashed;

  static TORCHOPS_INLINE CellOutput from(const S& o, const S& shown) {
    return {sigmoid(o), tanh(shown)};
  }

  TORCHOPS_INLINE S next_hidden() const { return output * squashed; }
  TORCHOPS_INLINE S grad_o(const S& grad_hidden) const {
    return grad_hidden * output * squashed * (1 - output);
  }
  TORCHOPS_INLINE S grad_shown(const S& grad_hidden) const {
    return grad_hidden * output * (1 - squashed * squashed);
  }
};

}  // namespace torchops
